// A scan as its recurrence, with the state in f32 registers. It shares no step with the chunked
// kernels, whose reference it is.
//
// The gradient of log_decay[u] is the sum, over the tokens of its sample from u on, of
// d_output . output - value . d_value, both without the skip. Nothing in that difference has been
// rounded to bf16. For one channel it is query x d_query and key x d_key of what each token reads,
// less key x d_key of what it writes; heads then share no key.
//
// A delta rule is a scan of its *errors*: each value less what the state gives for its key. Going
// backward, each d_value is taken out of the state's gradient again, as an update was of the state.

#include "codegen/gpu/plain/Scan.h"

#include <bit>

using namespace mlir;

namespace lfc::codegen {
namespace {

constexpr int64_t mostScanThreads = 512;

SmallVector<MemRefType> argumentsOf(const ScanProblem &problem) {
  SmallVector<MemRefType> types = problem.types.present();
  if (int64_t bytes = problem.plainWorkspaceBytes())
    types.push_back(MemRefType::get({bytes / 4}, problem.types.logDecay.getElementType()));
  return types;
}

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
               argumentsOf(problem), problem.batch * blocksForSequence, warps * warpWidth),
        at(kernel, problem), sequence(kernel.block() / blocksForSequence),
        part(kernel.block() % blocksForSequence) {
    if (problem.plainWorkspaceBytes() > 0)
      workspace = kernel.nextArgument();
  }

  enum class Kept { Error, DValue, DKey };

  /// In the workspace. A key's are by group and column, and the others by head and row.
  Expr indexOf(Kept kind, Expr token, const Place &place) const {
    Expr row = sequence * problem.length + token;
    Expr own =
        kind == Kept::DKey
            ? (row * problem.groups + place.head / problem.headsInGroup) * problem.stateSize +
                  place.column
            : (row * problem.heads + place.head) * problem.headSize + place.row;
    return own + static_cast<int64_t>(kind) * problem.types.value.getNumElements();
  }
  Expr recall(Kept kind, Expr token, const Place &place) {
    return kernel.load(workspace, indexOf(kind, token, place));
  }
  void keep(Kept kind, Expr token, const Place &place, Expr value) {
    kernel.store(workspace, indexOf(kind, token, place), value);
  }

  /// Calls `read` with each token, and its state or the gradient of that. For a delta rule, `solve`
  /// finds the error or d_value of this thread's one row; without it they are recalled.
  void run(ScanDirection direction, ArrayRef<Place> places, Exprs &variables,
           function_ref<void(Expr token, const Exprs &state)> read,
           function_ref<Expr(Expr token, const Exprs &state)> solve = nullptr) {
    bool isForward = direction == ScanDirection::Forward;
    Exprs state(places.size(), 0.0F);
    kernel.loop(0, at.realTokens, 1, {&state, &variables}, [&](Expr round) {
      Expr token = isForward ? round : at.realTokens - 1 - round;
      auto decay = [&] {
        for (auto [element, place] : llvm::zip_equal(state, places)) {
          Exprs where = {sequence, token, place.head, place.column};
          Expr factor =
              fastExp(at.logDecay.load(ArrayRef(where).take_front(at.logDecay.type.getRank())));
          element = unlessStart(token, element * factor);
        }
      };
      auto add = [&](const StridedArray &columns, function_ref<Expr(const Place &)> rowOf) {
        for (auto [element, place] : llvm::zip_equal(state, places))
          element =
              select(place.exists,
                     multiplyAdd(rowOf(place), ofGroup(columns, token, place), element), 0.0F);
      };
      if (isForward) {
        decay();
        Expr error = solve ? solve(token, state) : Expr();
        add(at.key, [&](const Place &place) {
          return solve ? timesStep(error, token, place.head) : stepped(token, place);
        });
        return read(token, state);
      }
      add(at.query, [&](const Place &place) { return ofHead(at.output, token, place); });
      read(token, state);
      if (problem.isDelta) {
        Expr dValue = solve ? solve(token, state) : Expr();
        add(at.key, [&](const Place &place) {
          return 0.0F - (solve ? dValue : recall(Kept::DValue, token, place));
        });
      }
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
  Expr stepped(Expr token, const Place &place) {
    return timesStep(problem.isDelta ? recall(Kept::Error, token, place)
                                     : ofHead(at.value, token, place),
                     token, place.head);
  }
  Expr unlessStart(Expr token, Expr x) const {
    return at.positions ? select(at.positions.load({sequence, token}) == 0, 0.0F, x) : x;
  }

  /// Going backward. d_log_decay has a token's terms as a reader, and `sum` those of later tokens.
  void addToDecayGradient(Expr &sum, ArrayRef<Expr> where, Expr asWriter) const {
    sum = unlessStart(where[1], sum + (at.dLogDecay.load(where) - asWriter));
    at.dLogDecay.store(where, sum);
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
  Value workspace;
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

  auto readWith = [&](const StridedArray &columns, Expr token, const Exprs &state) {
    Expr sum = 0.0F;
    for (auto [element, place] : llvm::zip_equal(state, places))
      sum = multiplyAdd(element, r.ofGroup(columns, token, place), sum);
    return kernel.reduceLanes(sum, lanes, std::plus<>());
  };
  auto solve = [&](Expr token, const Exprs &state) {
    Expr known = readWith(at.key, token, state);
    Expr found =
        isForward ? r.ofHead(at.value, token, own) - known : r.timesStep(known, token, head);
    if (problem.isGradient())
      kernel.when(ownsRow, [&] {
        r.keep(isForward ? Recurrence::Kept::Error : Recurrence::Kept::DValue, token, own, found);
      });
    return found;
  };

  Exprs dLogDecay = {0.0F};
  auto read = [&](Expr token, const Exprs &state) {
    Expr sum = readWith(isForward ? at.query : at.key, token, state);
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
    if (isForward && problem.decaysByChannel())
      return;
    if (isForward) {
      Expr arriving = dot(dOutput, sum);
      return kernel.when(isFirst, [&] { at.dLogDecay.store(where, arriving); });
    }

    storeRow(at.dValue, r.timesStep(sum, token, head), dOutput);
    Expr ofValue = dot(value, sum), dSkip = at.dSkip ? dot(value, dOutput) : Expr();
    Expr dStep =
        problem.isDelta ? dot(r.recall(Recurrence::Kept::Error, token, own), sum) : ofValue;
    kernel.when(isFirst,
                [&] {
                  if (!problem.decaysByChannel())
                    r.addToDecayGradient(dLogDecay[0], where, r.timesStep(ofValue, token, head));
                  if (at.dStep)
                    at.dStep.store(where, dStep);
                  if (at.dSkip)
                    at.dSkip.store(where, dSkip);
                },
                {&dLogDecay});
  };
  r.run(direction, places, dLogDecay, read,
        problem.isDelta ? solve : function_ref<Expr(Expr, const Exprs &)>());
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
  Exprs dLogDecay = {0.0F};
  r.run(direction, places, dLogDecay, [&](Expr token, const Exprs &state) {
    Expr sum = 0.0F;
    for (auto [element, place] : llvm::zip_equal(state, places))
      sum = multiplyAdd(
          element, isForward ? r.ofHead(r.at.output, token, place) : r.stepped(token, place), sum);
    sum = r.sumOverBlock(sum);
    using enum Recurrence::Kept;
    const std::array where = {r.sequence, token, group, column};
    auto ofChannel = [&](const StridedArray &tensor) {
      return r.ofGroup(tensor, token, places.front());
    };
    if (problem.isDelta && isForward) { // a key also reads the state, before its own update
      Expr read = 0.0F;
      for (auto [element, place] : llvm::zip_equal(state, places)) {
        Expr before = element - r.stepped(token, place) * r.ofGroup(r.at.key, token, place);
        read =
            multiplyAdd(select(place.exists, before, 0.0F), r.recall(DValue, token, place), read);
      }
      read = r.sumOverBlock(read);
      r.kernel.when(r.kernel.thread() == 0, [&] {
        r.keep(DKey, token, places.front(), read);
        if (problem.decaysByChannel())
          r.at.dLogDecay.store(where, ofChannel(r.at.query) * sum - ofChannel(r.at.key) * read);
      });
    } else if (problem.isDelta) {
      if (problem.decaysByChannel())
        r.kernel.when(r.kernel.thread() == 0,
                      [&] { r.addToDecayGradient(dLogDecay[0], where, ofChannel(r.at.key) * sum); },
                      {&dLogDecay});
      sum = sum - r.recall(DKey, token, places.front());
    }
    r.kernel.when(r.kernel.thread() == 0,
                  [&] { (isForward ? r.at.dQuery : r.at.dKey).store(where, sum); });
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
