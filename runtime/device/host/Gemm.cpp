#include "runtime/device/host/Command.h"

#include "runtime/artifact/Symmetric.h"
#include "runtime/device/host/Matmul.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <numeric>

namespace lfc::runtime::host {
namespace {

/// Of one matmul of a batch, or of the only one.
MatmulProblem problemOf(const schema::Gemm &gemm, int64_t number, std::byte *arena) {
  int rowAxis = static_cast<int>(gemm.c()->shape()->size()) - 2;
  auto own = [&](const schema::View *view) {
    return view ? from(matrixOf(*view, arena, rowAxis), 0, number * view->strides()->Get(0))
                : Matrix();
  };
  return {.m = gemm.c()->shape()->Get(rowAxis),
          .n = gemm.c()->shape()->Get(rowAxis + 1),
          .k = gemm.a()->shape()->Get(rowAxis + (gemm.transpose_a() ? 0 : 1)),
          .a = {own(gemm.a()), gemm.transpose_a()},
          .b = {own(gemm.b()), gemm.transpose_b()},
          .c = own(gemm.c()),
          .bias = gemm.bias() ? matrixOf(*gemm.bias(), arena) : Matrix(),
          .accumulate = gemm.accumulate(),
          .addend = own(gemm.addend()),
          .scale = gemm.scale(),
          .addendScale = gemm.addend_scale()};
}

/// To pack b would cost a matmul of few rows more than its arithmetic.
class Thin {
public:
  /// Dot products keep their sums in registers, and pairs of bf16 make packing pay sooner.
  static int64_t mostRows(const MatmulProblem &problem) {
    bool isPlain = !problem.a.isTransposed && !problem.addend.data && problem.scale == 1;
    return !isPlain ? 0 : problem.b.isTransposed && !problem.b.stored.isBf16 ? 24 : 8;
  }

  static int64_t scratchFloats(const MatmulProblem &problem) {
    return std::min(problem.m, mostRows(problem)) * (problem.k + widest) + widest;
  }

  static void run(const MatmulProblem &problem, const VectorRoutines &routines, Workers &workers) {
    // A small matmul is done sooner than another thread could be told of it.
    constexpr int64_t leastSharedElements = 1 << 15;
    const int64_t threads = problem.n * problem.k < leastSharedElements ? 1 : workers.size();
    const int64_t unit = problem.b.isTransposed ? routines.tileColumns / routines.lanes : 64;
    const int64_t parts = divideUp(problem.n, threads * (widest - unit)) * threads;
    Division columns{problem.n, unit, std::min(parts, divideUp(problem.n, unit))};
    workers.forEach(columns.parts, [&](int64_t part, float *scratch) {
      compute(problem, columns[part], routines, scratch);
    });
  }

private:
  static constexpr int64_t widest = 4096;

  static void compute(const MatmulProblem &problem, Span columns, const VectorRoutines &routines,
                      float *scratch) {
    const int64_t m = problem.m, n = columns.size;
    const Matrix result = from(problem.c, 0, columns.begin), bias = matrixOf(scratch, 0);
    const Matrix sums = result.isBf16 ? matrixOf(scratch + widest, n) : result;
    const Matrix a =
        widened(routines, problem.a.stored, m, problem.k, scratch + (m + 1) * widest, problem.k);
    if (problem.bias.data)
      routines.copy(from(problem.bias, 0, columns.begin), bias, 1, n);
    if (problem.accumulate && result.isBf16)
      routines.copy(result, sums, m, n);
    for (int64_t row = 0; row < m; ++row) {
      float *own = floatsOf(from(sums, row, 0));
      if (!problem.accumulate)
        std::fill_n(own, n, 0.F);
      if (problem.bias.data)
        std::transform(own, own + n, floatsOf(bias), own, std::plus());
    }
    routines.multiplyThin({m, n, problem.k, floatsOf(a), a.stride, problem.b.at(0, columns.begin),
                           problem.b.isTransposed, floatsOf(sums), sums.stride});
    if (result.isBf16)
      routines.copy(sums, result, m, n);
  }
};

/// Copies what a square has below its diagonal to above it.
void mirrorSquare(Matrix square, int64_t size, const VectorRoutines &routines) {
  if (size < 2)
    return;
  // Halves that are whole vectors are transposed fastest.
  auto half = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size - 1)));
  routines.transpose(from(square, half, 0), from(square, 0, half), size - half, half);
  mirrorSquare(square, half, routines);
  mirrorSquare(from(square, half, half), size - half, routines);
}

/// Computes some rows of a band of columns, which begin at the diagonal or lie wholly below it, and
/// mirrors them. Each element above the diagonal is thus a copy, however c is divided.
void multiplyLower(MatmulProblem problem, Span rows, Span columns, const VectorRoutines &routines,
                   float *scratch) {
  Matrix whole = problem.c;
  problem.m = rows.size, problem.n = columns.size;
  problem.a.stored = problem.a.at(rows.begin, 0);
  problem.b.stored = problem.b.at(0, columns.begin);
  problem.c = from(whole, rows.begin, columns.begin);
  if (problem.addend.data)
    problem.addend = from(problem.addend, rows.begin, columns.begin);
  Matmul matmul(problem, routines);
  for (int64_t block = 0; block < matmul.blocks(); ++block)
    matmul.compute(block, scratch);

  int64_t square = rows.begin == columns.begin ? columns.size : 0;
  mirrorSquare(problem.c, square, routines);
  if (square < rows.size)
    routines.transpose(from(problem.c, square, 0), from(whole, columns.begin, rows.begin + square),
                       rows.size - square, columns.size);
}

/// Its work is divided as it starts, since its extent may have changed.
class Gemm final : public Command {
public:
  Gemm(const schema::Gemm &gemm, const Context &context)
      : gemm(gemm), context(context), isBatch(gemm.c()->shape()->size() == 3) {}

  int64_t scratchFloats() const override {
    const MatmulProblem problem = problemOf(gemm, 0, context.arena);
    return std::max(Matmul(problem, context.routines).mostScratchFloats(),
                    Thin::scratchFloats(problem));
  }

  void run(Workers &workers) const override {
    MatmulProblem problem = problemOf(gemm, 0, context.arena);
    int64_t batch = isBatch ? context.share.of(gemm.c()->shape()->Get(0)) : 1;
    if (int64_t &rows = gemm.transpose_a() ? problem.k : problem.m; !isBatch)
      rows = context.share.of(rows);
    if (batch == 0 || problem.m == 0 || (problem.k == 0 && problem.accumulate))
      return;
    if (!isBatch && problem.m <= Thin::mostRows(problem))
      return Thin::run(problem, context.routines, workers);
    if (gemm.symmetric() && schema::symmetricBandWidth(problem.n) < problem.n)
      return runSymmetric(batch, problem.n, workers);

    // Whole matmuls are the cheapest shares, where there are enough to keep the threads even.
    int sharers = batch >= 8 * int64_t{context.threads}
                      ? 1
                      : context.threads / static_cast<int>(std::gcd(batch, context.threads));
    Matmul first(problem, context.routines);
    first.divideAmong(sharers);
    int64_t blocks = first.blocks();
    workers.forEach(batch * blocks, [&](int64_t item, float *scratch) {
      if (item < blocks)
        return first.compute(item, scratch);
      Matmul own(problemOf(gemm, item / blocks, context.arena), context.routines);
      own.divideLike(first);
      own.compute(item % blocks, scratch);
    });
  }

private:
  void runSymmetric(int64_t batch, int64_t side, Workers &workers) const {
    int64_t width = schema::symmetricBandWidth(side);
    int64_t bands = divideUp(side, width);
    // Bands differ in height, so they are cut into squares where threads have few matrices each.
    int64_t height =
        batch % workers.size() == 0 || batch >= 8 * int64_t{workers.size()} ? side : width;
    int64_t pieces = height == side ? bands : bands * (bands + 1) / 2;
    workers.forEach(batch * pieces, [&](int64_t item, float *scratch) {
      int64_t column = 0, piece = item % pieces;
      for (; piece >= divideUp(side - column, height); column += width)
        piece -= divideUp(side - column, height);
      int64_t row = column + piece * height;
      multiplyLower(problemOf(gemm, item / pieces, context.arena),
                    {row, std::min(height, side - row)}, {column, std::min(width, side - column)},
                    context.routines, scratch);
    });
  }

  const schema::Gemm &gemm;
  Context context;
  bool isBatch;
};

} // namespace

std::unique_ptr<Command> prepareGemm(const schema::Gemm &gemm, const Context &context) {
  return std::make_unique<Gemm>(gemm, context);
}

double measurePeakFlops(const VectorRoutines &routines, Workers &workers, bool inBf16) {
  constexpr int64_t depth = 96, widest = 48, repeats = 256, fewTrials = 16, mostTrials = 256;
  int64_t m = routines.tileRows, n = routines.tileColumns, items = 4 * int64_t{workers.size()};
  bool inPairs = inBf16 && routines.pairs;
  auto multiply = inPairs ? routines.pairs->multiply : routines.multiply;
  auto item = [&](int64_t, float *) {
    alignas(64) float operands[depth * widest] = {}, sums[widest * widest];
    for (int64_t repeat = 0; repeat < repeats; ++repeat)
      multiply({.m = m,
                .n = n,
                .k = depth,
                .a = operands,
                .aRowStride = depth,
                .aDepthStride = 1,
                .b = operands,
                .bRowStride = n,
                .bPanelStride = 0,
                .c = sums,
                .cRowStride = n});
  };
  auto rateOf = [&](int64_t count, const auto &work) {
    auto start = std::chrono::steady_clock::now();
    work();
    std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    return (inPairs ? 4.0 : 2.0) * m * n * depth * repeats * count / elapsed.count();
  };
  // New threads may share a core until the system spreads them, so a poor speed-up is tried again.
  double alone = 0, best = 0;
  for (int trial = 0; trial < (best < 0.7 * alone * workers.size() ? mostTrials : fewTrials);
       ++trial) {
    alone = std::max(alone, rateOf(1, [&] { item(0, nullptr); }));
    best = std::max(best, rateOf(items, [&] { workers.forEach(items, item); }));
  }
  return best;
}

} // namespace lfc::runtime::host
