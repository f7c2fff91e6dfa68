// A scan as its recurrence, with the state in f32 registers. It shares no step with the chunked
// kernels, whose reference it is.
//
// The gradient of log_decay[u] is the sum, over the tokens of its sample from u on, of
// d_output . output - value . d_value, both without the skip. Nothing in that difference has been
// rounded to bf16.

#include "codegen/gpu/plain/Scan.h"

#include <bit>

using namespace mlir;

namespace lfc::codegen {
namespace {

constexpr int64_t mostScanThreads = 512;

/// A block that takes some elements of one sequence's states through all of its tokens.
class Recurrence {
public:
  struct Place {
    Expr head, row, column; ///< always within the state
    Expr exists;
  };

  Recurrence(const KernelSite &site, const Twine &suffix, const ScanProblem &problem,
             int64_t blocksForSequence, int64_t workers)
      : problem(problem), warpWidth(site.gpu.warpWidth), warps(ceilDiv(workers, warpWidth)),
        kernel({site.module, site.location, (site.name + suffix).str(), site.gpu},
               problem.types.present(), problem.batch * blocksForSequence, warps * warpWidth),
        at(kernel, problem), sequence(kernel.block() / blocksForSequence),
        part(kernel.block() % blocksForSequence) {}

  /// Calls `read` with each token, and its state or the gradient of that.
  void run(ScanDirection direction, ArrayRef<Place> places, Exprs &variables,
           function_ref<void(Expr token, const Exprs &state)> read) {
    bool isForward = direction == ScanDirection::Forward;
    Exprs state(places.size(), 0.0F);
    kernel.loop(0, at.realTokens, 1, {&state, &variables}, [&](Expr round) {
      Expr token = isForward ? round : at.realTokens - 1 - round;
      auto decay = [&] {
        for (auto [element, place] : llvm::zip_equal(state, places)) {
          Expr factor = fastExp(at.logDecay.load({sequence, token, place.head}));
          element = unlessStart(token, element * factor);
        }
      };
      if (isForward)
        decay();
      for (auto [element, place] : llvm::zip_equal(state, places)) {
        Expr row = isForward ? stepped(token, place) : ofHead(at.output, token, place);
        Expr column = ofGroup(isForward ? at.key : at.query, token, place);
        element = select(place.exists, multiplyAdd(row, column, element), 0.0F);
      }
      read(token, state);
      if (!isForward)
        decay();
    });
  }

  Expr ofHead(const StridedArray &tensor, Expr token, const Place &place) const {
    return widen(tensor.load({sequence, token, place.head, place.row}));
  }
  Expr ofGroup(const StridedArray &tensor, Expr token, const Place &place) const {
    return widen(tensor.load({sequence, token, place.head / problem.headsInGroup, place.column}));
  }
  Expr timesStep(Expr x, Expr token, Expr head) const {
    return at.step ? x * at.step.load({sequence, token, head}) : x;
  }
  Expr stepped(Expr token, const Place &place) const {
    return timesStep(ofHead(at.value, token, place), token, place.head);
  }
  Expr unlessStart(Expr token, Expr x) const {
    return at.positions ? select(at.positions.load({sequence, token}) == 0, 0.0F, x) : x;
  }

  Expr sumOverBlock(Expr x) {
    x = kernel.reduceLanes(x, warpWidth, std::plus<>());
    if (warps == 1)
      return x;
    Value totals = kernel.sharedArray(warps, kernel.ops().getF32Type());
    kernel.when(kernel.thread() % warpWidth == 0,
                [&] { kernel.store(totals, kernel.thread() / warpWidth, x); });
    kernel.barrier();
    Expr sum = 0.0F;
    for (int64_t warp = 0; warp < warps; ++warp)
      sum = sum + kernel.load(totals, warp);
    kernel.barrier();
    return sum;
  }

  const ScanProblem &problem;
  int64_t warpWidth, warps;
  KernelBuilder kernel;
  ScanArguments at;
  Expr sequence, part;
};

/// A block has one head's state, and neighbouring lanes share each of its rows. Forward, it gives
/// the output, or for a gradient leaves d_output . output in d_log_decay. Backward, it gives the
/// gradients of all that belongs to a head.
GpuKernel emitScanByHeads(const KernelSite &site, const ScanProblem &problem,
                          ScanDirection direction) {
  bool isForward = direction == ScanDirection::Forward;
  int64_t most = std::min(mostScanThreads, site.gpu.maxBlockThreads) / problem.headSize;
  auto lanes = static_cast<int64_t>(std::bit_floor<uint64_t>(
      std::max<int64_t>(1, std::min({most, site.gpu.warpWidth, problem.stateSize / 4}))));
  Recurrence r(site, isForward ? "_outputs" : "_values", problem, problem.heads,
               problem.headSize * lanes);
  KernelBuilder &kernel = r.kernel;
  const ScanArguments &at = r.at;
  Expr head = r.part, row = kernel.thread() / lanes, lane = kernel.thread() % lanes;
  SmallVector<Recurrence::Place, 0> places;
  for (int64_t first = 0; first < problem.stateSize; first += lanes)
    places.push_back({head, min(row, problem.headSize - 1),
                      min(lane + first, problem.stateSize - 1),
                      (row < problem.headSize) & (lane + first < problem.stateSize)});
  const Recurrence::Place &own = places.front();
  Expr ownsRow = own.exists & (lane == 0);

  Exprs dLogDecay = {0.0F};
  r.run(direction, places, dLogDecay, [&](Expr token, const Exprs &state) {
    Expr sum = 0.0F;
    for (auto [element, place] : llvm::zip_equal(state, places))
      sum = multiplyAdd(element, r.ofGroup(isForward ? at.query : at.key, token, place), sum);
    sum = kernel.reduceLanes(sum, lanes, std::plus<>());
    std::array where = {r.sequence, token, head};
    auto storeRow = [&](const StridedArray &to, Expr result, Expr skipped) {
      if (at.skip)
        result = multiplyAdd(at.skip.load(where), skipped, result);
      kernel.when(ownsRow, [&] { to.store({r.sequence, token, head, row}, result); });
    };
    auto dot = [&](Expr a, Expr b) { return r.sumOverBlock(select(ownsRow, a * b, 0.0F)); };
    Expr value = r.ofHead(at.value, token, own), isFirst = kernel.thread() == 0;
    if (!problem.isGradient())
      return storeRow(at.output, sum, value);
    Expr dOutput = r.ofHead(at.output, token, own);
    if (isForward) {
      Expr arriving = dot(dOutput, sum);
      return kernel.when(isFirst, [&] { at.dLogDecay.store(where, arriving); });
    }

    storeRow(at.dValue, r.timesStep(sum, token, head), dOutput);
    Expr dStep = dot(value, sum), dSkip = at.dSkip ? dot(value, dOutput) : Expr();
    kernel.when(isFirst,
                [&] {
                  Expr change = at.dLogDecay.load(where) - r.timesStep(dStep, token, head);
                  dLogDecay[0] = r.unlessStart(token, dLogDecay[0] + change);
                  at.dLogDecay.store(where, dLogDecay[0]);
                  if (at.dStep) {
                    at.dStep.store(where, dStep);
                    at.dSkip.store(where, dSkip);
                  }
                },
                {&dLogDecay});
  });
  return kernel.kernel();
}

/// A block has one column of the states of all of a group's heads. It gives the query's gradient
/// going forward, and the key's going backward.
GpuKernel emitScanByColumns(const KernelSite &site, const ScanProblem &problem,
                            ScanDirection direction) {
  bool isForward = direction == ScanDirection::Forward;
  int64_t elements = problem.headsInGroup * problem.headSize;
  Recurrence r(site, isForward ? "_queries" : "_keys", problem, problem.groups * problem.stateSize,
               std::min({ceilDiv(elements, 4), mostScanThreads, site.gpu.maxBlockThreads}));
  Expr group = r.part / problem.stateSize, column = r.part % problem.stateSize;
  SmallVector<Recurrence::Place, 0> places;
  for (int64_t first = 0; first < elements; first += r.warps * r.warpWidth) {
    Expr number = r.kernel.thread() + first, within = min(number, elements - 1);
    places.push_back({group * problem.headsInGroup + within / problem.headSize,
                      within % problem.headSize, column, number < elements});
  }
  Exprs none;
  r.run(direction, places, none, [&](Expr token, const Exprs &state) {
    Expr sum = 0.0F;
    for (auto [element, place] : llvm::zip_equal(state, places))
      sum = multiplyAdd(
          element, isForward ? r.ofHead(r.at.output, token, place) : r.stepped(token, place), sum);
    sum = r.sumOverBlock(sum);
    r.kernel.when(r.kernel.thread() == 0, [&] {
      (isForward ? r.at.dQuery : r.at.dKey).store({r.sequence, token, group, column}, sum);
    });
  });
  return r.kernel.kernel();
}

} // namespace

SmallVector<GpuKernel> emitPlainScan(const KernelSite &site, const ScanProblem &problem) {
  using enum ScanDirection;
  if (!problem.isGradient())
    return {emitScanByHeads(site, problem, Forward)};
  return {emitScanByHeads(site, problem, Forward), emitScanByHeads(site, problem, Backward),
          emitScanByColumns(site, problem, Forward), emitScanByColumns(site, problem, Backward)};
}

} // namespace lfc::codegen
