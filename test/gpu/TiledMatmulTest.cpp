// Drawn matmuls of every kind against three loops. LFC_DRAWS=N draws N of each kind for each chip.

#include "test/gpu/Task.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <optional>
#include <random>

namespace lfc::test {
namespace {

enum class MatmulKind { Dense, Batch, Symmetric, RowsByGroup, SumsOfGroups };
constexpr int matmulKinds = 5;

/// c[rows, columns] = a[rows, depth] x b[depth, columns], for each matrix or group.
class DrawnMatmul {
public:
  /// `longest` bounds the rows and the columns.
  DrawnMatmul(Task &task, MatmulKind kind, unsigned seed, int64_t longest)
      : task(task), kind(kind), name(fmt::format("m{}", seed)), generator(seed) {
    using enum MatmulKind;
    bool isGrouped = kind == RowsByGroup || kind == SumsOfGroups;
    isAligned = !oneIn(4);
    rows = drawSize(longest);
    columns = kind == Symmetric ? rows : drawSize(longest);
    depth = drawSize(400);
    matrices = kind == Dense ? 1 : 1 + upTo(isGrouped ? 5 : 2);
    transposesA = kind == SumsOfGroups || (kind != RowsByGroup && oneIn(2));
    transposesB = kind == Symmetric ? !transposesA : kind != SumsOfGroups && oneIn(2);
    bool isF32 = kind == SumsOfGroups || (kind == Dense && oneIn(2));
    Element result = isF32 ? Element::F32 : Element::Bf16;

    bool isBatch = kind == Batch || kind == Symmetric, hasGaps = !isGrouped;
    a = &declare("a", Element::Bf16, shapeOf(isBatch, rows, depth, transposesA), hasGaps);
    b = kind == Symmetric
            ? a
            : &declare("b", Element::Bf16,
                       shapeOf(isBatch || kind == RowsByGroup, depth, columns, transposesB),
                       hasGaps);
    c = &declare("c", result, shapeOf(isBatch || kind == SumsOfGroups, rows, columns), hasGaps);
    accumulates = (kind == Dense || kind == SumsOfGroups) && oneIn(2);
    if (kind == Dense && oneIn(2))
      bias = &declare("bias", result, {columns}, false);
    if (isBatch && !oneIn(3))
      drawAddend();

    end = a->shape[0];
    if (isGrouped)
      drawOffsets();
    else if (kind != Symmetric && (isBatch || !transposesA || !transposesB) && oneIn(2))
      drawExtent();
    task.addCommands(command = commandText());
    expected = reference();
    initial = *c;
  }

  /// Puts c back as it was, for another run.
  void checkAndReset() {
    // What follows the rows that matter may be anything.
    bool isWhole = kind == MatmulKind::SumsOfGroups || (kind == MatmulKind::Dense && transposesA);
    for (int64_t i = isWhole ? c->size : end * (c->size / c->shape[0]); i < c->size; ++i)
      c->set(i, expected[i] = 0);
    expectClose(*c, expected, 1e-4,
                fmt::format("{} x {} x {} to {}: {}", rows, columns, depth, end, command));
    *c = *initial;
  }

private:
  using Shape = std::vector<int64_t>;

  bool oneIn(unsigned count) { return generator() % count == 0; }
  int64_t upTo(int64_t most) { return static_cast<int64_t>(generator() % (most + 1)); }

  /// Whole tiles, whole vectors, or anything.
  int64_t drawSize(int64_t most) {
    int64_t unit = !isAligned ? 1 : oneIn(3) && most >= 64 ? 64 : 8;
    return unit * (1 + upTo(most / unit - 1));
  }

  Shape shapeOf(bool isStack, int64_t height, int64_t width, bool isTransposed = false) const {
    Shape shape = isTransposed ? Shape{width, height} : Shape{height, width};
    if (isStack)
      shape.insert(shape.begin(), matrices);
    return shape;
  }

  Tensor &declare(const std::string &role, Element element, const Shape &shape, bool mayHaveGaps) {
    int64_t gap = mayHaveGaps && oneIn(2) ? (isAligned ? 8 : 3) : 0;
    Tensor &tensor = tensors.emplace_back(Tensor::random(element, shape, gap, generator()));
    task.declare(name + role, tensor, {.skippedElements = isAligned ? 0 : upTo(1)});
    return tensor;
  }

  void drawAddend() {
    addend = &declare("addend", Element::Bf16, c->shape, true);
    scale = 0.5;
    for (int64_t i = 0; kind == MatmulKind::Symmetric && i < addend->size; ++i)
      addend->set(i, addend->get(i - i % (rows * rows) + i % rows * rows + i / rows % rows));
  }

  /// Some groups are empty, and the last may end early.
  void drawOffsets() {
    Tensor &tensor = declare("offsets", Element::I32, {matrices + 1}, false);
    offsets = {0};
    for (int64_t group = 0; group < matrices; ++group)
      offsets.push_back(oneIn(4) ? offsets.back() : oneIn(matrices) ? end : upTo(end));
    std::ranges::sort(offsets);
    for (int64_t group = 0; group <= matrices; ++group)
      tensor.set(group, offsets[group]);
    spoilRowsFrom(offsets.back());
  }

  void drawExtent() {
    int64_t run = end % 4 == 0 && oneIn(2) ? 4 : 1, filled = oneIn(8) ? 0 : 1 + upTo(end / run - 1);
    extent = fmt::format("graph.extent = #graph.extent<name = \"{}\", size = {}>", name, end / run);
    task.setExtent(name, filled);
    spoilRowsFrom(filled * run);
  }

  void spoilRowsFrom(int64_t first) {
    end = first;
    bool sumsRows = transposesA && a->shape.size() == 2;
    for (Tensor *operand : {a, sumsRows ? b : a})
      for (int64_t i = end * (operand->size / operand->shape[0]); i < operand->size; ++i)
        operand->set(i, NAN);
  }

  std::string commandText() const {
    std::vector<std::string> attributes;
    auto mark = [&](bool holds, const std::string &attribute) {
      if (holds)
        attributes.push_back(attribute);
    };
    mark(transposesA, offsets.empty() ? "transpose_a" : "sums_rows");
    mark(transposesB, "transpose_b");
    mark(accumulates, "accumulate");
    mark(kind == MatmulKind::Symmetric, "symmetric");
    mark(addend != nullptr, "scale = 0.5 : f32, addend_scale = -3.0 : f32");
    mark(!extent.empty(), extent);
    std::string list = fmt::format("{}", fmt::join(attributes, ", "));
    if (!offsets.empty())
      return fmt::format("exec.grouped_gemm %{0}a, %{0}b, %{0}offsets -> %{0}c {{{1}}} : "
                         "!{0}a, !{0}b, !{0}offsets, !{0}c",
                         name, list);
    std::string term = bias ? name + "bias" : addend ? name + "addend" : "";
    return fmt::format(
        "exec.gemm %{0}a, %{0}{1} -> %{0}c {2}{3} {{{4}}} : !{0}a, !{0}{1}, !{0}c{5}", name,
        a == b ? "a" : "b",
        bias     ? "bias %"
        : addend ? "plus %"
                 : "",
        term, list, term.empty() ? "" : ", !" + term);
  }

  std::vector<double> reference() const {
    std::vector<double> left = a->values(), right = b->values(), all(c->size);
    for (int64_t matrix = 0; matrix < matrices; ++matrix) {
      auto startOf = [&](const Tensor *x) {
        return x->shape.size() == 3 ? x->size / matrices * matrix : 0;
      };
      std::pair<int64_t, int64_t> down = {0, rows}, along = {0, depth};
      if (!offsets.empty())
        (transposesA ? along : down) = {offsets[matrix], offsets[matrix + 1]};
      else if (kind == MatmulKind::Dense)
        (transposesA ? along : down).second = end;
      int64_t stepA = transposesA ? rows : 1, stepB = transposesB ? 1 : columns;
      for (int64_t i = down.first; i < down.second; ++i)
        for (int64_t j = 0; j < columns; ++j) {
          const double *x = &left[startOf(a) + (transposesA ? i : i * depth)];
          const double *y = &right[startOf(b) + (transposesB ? j * depth : j)];
          double sum = 0;
          for (int64_t k = along.first; k < along.second; ++k)
            sum += x[k * stepA] * y[k * stepB];
          int64_t at = startOf(c) + i * columns + j;
          all[at] = scale * sum + (addend ? -3 * addend->get(at) : 0) + (bias ? bias->get(j) : 0) +
                    (accumulates ? c->get(at) : 0);
        }
    }
    return all;
  }

  Task &task;
  MatmulKind kind;
  std::string name, extent, command;
  std::mt19937 generator;
  int64_t matrices = 1, rows = 0, columns = 0, depth = 0;
  /// Of what matters along a's first dimension.
  int64_t end = 0;
  bool isAligned = false, transposesA = false, transposesB = false, accumulates = false;
  double scale = 1;
  std::deque<Tensor> tensors;
  Tensor *a = nullptr, *b = nullptr, *c = nullptr, *bias = nullptr, *addend = nullptr;
  std::vector<int64_t> offsets;
  std::vector<double> expected;
  std::optional<Tensor> initial;
};

class TiledMatmul : public testing::TestWithParam<size_t> {
protected:
  const std::string &chip = tensorCoreChips[GetParam()];
};

TEST_P(TiledMatmul, DrawnOnesMatchThreeLoops) {
  const char *draws = std::getenv("LFC_DRAWS");
  for (int draw = 0; draw < (draws ? std::stoi(draws) : 1); ++draw) {
    // The first draw has small tiles, which compile quickly.
    Task task(chip, std::array{32, 1, 6}[draw % 3]);
    std::deque<DrawnMatmul> matmuls;
    for (int kind = 0; kind < matmulKinds; ++kind)
      matmuls.emplace_back(task, static_cast<MatmulKind>(kind),
                           (draw * tensorCoreChips.size() + GetParam()) * matmulKinds + kind,
                           draw % 3 == 0 ? 96 : 320);
    for (Engine engine : task.engines()) {
      SCOPED_TRACE(nameOf(engine));
      task.run(engine);
      for (DrawnMatmul &matmul : matmuls)
        matmul.checkAndReset();
    }
  }
}

// Emulation aborts on any access outside an argument.
TEST_P(TiledMatmul, StaysInsideWhateverTheOffsets) {
  constexpr int64_t rows = 72, groups = 3;
  Tensor x = Tensor::random(Element::Bf16, {rows, 16}, 0, 1);
  Tensor weights = Tensor::random(Element::Bf16, {groups, 16, 16}, 0, 2);
  Tensor offsets(Element::I32, {groups + 1}), y(Element::Bf16, x.shape);
  Tensor sums(Element::F32, weights.shape);
  Task task(chip, 32);
  task.declare("x", x);
  task.declare("weights", weights);
  task.declare("offsets", offsets);
  task.declare("y", y);
  task.declare("sums", sums);
  task.addCommands(R"(
      exec.grouped_gemm %x, %weights, %offsets -> %y : !x, !weights, !offsets, !y
      exec.grouped_gemm %x, %x, %offsets -> %sums {sums_rows} : !x, !x, !offsets, !sums)");

  std::mt19937 generator(GetParam());
  const int64_t wild[] = {0, 1, rows / 2, rows - 1, rows, rows + 1, -1, INT32_MIN, INT32_MAX};
  for (int round = 0; round < 12; ++round) {
    for (int64_t group = 0; group <= groups; ++group)
      offsets.set(group, wild[generator() % std::size(wild)]);
    task.run();
    EXPECT_TRUE(std::ranges::all_of(sums.values(), [](double sum) {
      return std::abs(sum) <= rows;
    })) << testing::PrintToString(offsets.values());
  }
}

INSTANTIATE_TEST_SUITE_P(, TiledMatmul, testing::Range<size_t>(0, tensorCoreChips.size()),
                         [](const auto &info) { return tensorCoreChips[info.param].substr(5); });

} // namespace
} // namespace lfc::test
