// A matmul with a prologue or an epilogue must give the bits that its commands give one by one.
// Each kind of fusion runs on one chip; LFC_DRAWS=N draws N sizes of it on every chip.

#include "test/gpu/Task.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <random>
#include <regex>

namespace lfc::test {
namespace {

/// One case, in whose texts $M, $K and $W are the rows, the depth and the width, $N is twice the
/// width, and `!t` and `!f` are tensors of [$M, $W], of bf16 and f32.
class FusionCase {
public:
  FusionCase(const std::string &chip, unsigned seed, bool isLarge)
      : generator(seed), unit(seed % 5 == 4 ? 2 : 8),
        rows(draw(1, isLarge ? 128 : 80) * (isLarge ? 2 : 1)), depth(unit * draw(1, 400 / unit)),
        width(unit * draw(1, (isLarge ? 280 : 56) / unit)), filled(draw(1, rows)),
        task(chip, isLarge ? 1 : 32) {
    task.addKernels(expand("!t = tensor<$Mx$Wxbf16>\n!f = tensor<$Mx$Wxf32>"));
  }

  int64_t draw(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(generator() % (most - least + 1));
  }

  Tensor &add(const std::string &name, const std::vector<int64_t> &shape,
              Element element = Element::Bf16, bool isTemporary = false) {
    Tensor &tensor =
        tensors.emplace(name, Tensor::random(element, shape, 0, generator())).first->second;
    task.declare(name, tensor, {isTemporary});
    return tensor;
  }

  /// Of small whole numbers, whose product bf16 holds as exactly as the registers do.
  void addWhole(const std::string &name, const std::vector<int64_t> &shape) {
    Tensor &tensor = add(name, shape);
    for (int64_t index = 0; index < tensor.size; ++index)
      tensor.set(index, draw(-1, 1));
  }

  void addTemporary(const std::string &name, const std::vector<int64_t> &shape) {
    add(name, shape, Element::Bf16, true);
    temporaries.push_back(name);
  }

  /// `%offsets` of three groups, the second empty, and `%limit`, where they end.
  void addGroups() {
    Tensor &offsets = add("offsets", {groups + 1}, Element::I32);
    int64_t first = draw(0, filled);
    for (int64_t group = 0; group <= groups; ++group)
      offsets.set(group, group == 0 ? 0 : group == groups ? filled : first);
    task.addCommands("%limit = exec.view %offsets_bytes[12] : memref<16xi8> -> memref<i32>");
  }

  /// `%gathered`, which has rows of `%tokens`.
  void addGather() {
    constexpr int64_t tokens = 37;
    add("tokens", {tokens, depth});
    Tensor &ids = add("ids", {rows}, Element::I32);
    for (int64_t row = 0; row < rows; ++row)
      ids.set(row, draw(0, tokens - 1));
    addTemporary("gathered", {rows, depth});
    write(R"(
        exec.kernel @gather [!tokens, !ids] -> [!gathered] overwrites [-1] alignment 16 {
        ^bb0(%table: tensor<37x$Kxbf16>, %ids: tensor<$Mxi32>):
          %y = graph.embedding %table[%ids] : (tensor<37x$Kxbf16>, tensor<$Mxi32>) -> tensor<$Mx$Kxbf16>
          graph.yield %y : tensor<$Mx$Kxbf16>
        })",
          "exec.launch @gather(%tokens, %ids) -> (%gathered) : (!tokens, !ids) -> !gathered");
  }

  void write(const std::string &kernels, const std::string &commands) {
    task.addKernels(expand(kernels));
    task.addCommands(expand(commands));
  }

  /// The first `count` rows of each output must agree: in every bit, or for f32 sums nearly. The
  /// fused commands take so many `launches`, and write no temporary.
  void expectAgreement(const std::vector<std::string> &outputs, int64_t count, size_t launches) {
    SCOPED_TRACE(expand("$M x $W x $K"));
    std::map<std::string, Tensor> before = tensors;
    task.run(Engine::Emulator, /*fused=*/false);
    std::map<std::string, Tensor> expected = tensors;
    for (Engine engine : task.engines()) {
      SCOPED_TRACE(nameOf(engine));
      for (auto &[name, tensor] : tensors)
        tensor = before.at(name);
      EXPECT_EQ(task.run(engine), launches);
      for (const std::string &name : temporaries)
        EXPECT_TRUE(tensors.at(name).values() == before.at(name).values()) << name << " changed";
      for (const std::string &name : outputs) {
        const Tensor &actual = tensors.at(name), &wanted = expected.at(name);
        EXPECT_FALSE(wanted.values() == before.at(name).values()) << name << " is no output";
        // The interpreter rounds otherwise than the emulator, which may move a bf16 by a step.
        double share = engine == Engine::Emulator && keepsOrder ? 0 : 0x1p-5;
        double least = actual.shape.size() == 1 ? 1e-3 : 0;
        for (int64_t i = 0; i < count * (actual.size / actual.shape[0]); ++i)
          ASSERT_NEAR(actual.get(i), wanted.get(i), least + share * (1 + std::abs(wanted.get(i))))
              << name << " at element " << i;
      }
    }
  }

  static constexpr int64_t groups = 3;
  std::mt19937 generator;
  int64_t unit, rows, depth, width, filled;
  /// Whether the fused kernel adds its terms in the order of its commands.
  bool keepsOrder = true;
  Task task;

private:
  std::string expand(std::string text) const {
    for (auto [letter, size] : {std::pair{'M', rows}, {'K', depth}, {'W', width}, {'N', 2 * width}})
      text =
          std::regex_replace(text, std::regex(std::string("\\$") + letter), std::to_string(size));
    return text;
  }

  std::map<std::string, Tensor> tensors;
  std::vector<std::string> temporaries;
};

constexpr const char *swigluKernel = R"(
    exec.kernel @swiglu [!c, memref<i32>] -> [!y] overwrites [-1] alignment 16
        attributes {limit = $M} {
    ^bb0(%c: tensor<$Mx$Nxbf16>, %limit: tensor<i32>):
      %parts:2 = graph.split %c along 1 : tensor<$Mx$Nxbf16> -> !t, !t
      %gate = arith.extf %parts#0 : !t to !f
      %up = arith.extf %parts#1 : !t to !f
      %sigmoid = graph.logistic %gate : !f
      %silu = arith.mulf %gate, %sigmoid : !f
      %wide = arith.mulf %silu, %up : !f
      %y = arith.truncf %wide : !f to !t
      graph.yield %y : !t
    })";

void gatherAndSwiglu(FusionCase &own) {
  own.addGroups();
  own.addGather();
  own.add("w", {FusionCase::groups, 2 * own.width, own.depth});
  own.addTemporary("c", {own.rows, 2 * own.width});
  own.add("y", {own.rows, own.width});
  own.write(swigluKernel, R"(
      exec.grouped_gemm %gathered, %w, %offsets -> %c {transpose_b, mean_rows = $M}
          : !gathered, !w, !offsets, !c
      exec.launch @swiglu(%c, %limit) -> (%y) : (!c, memref<i32>) -> !y)");
  own.expectAgreement({"y"}, own.filled, 1);
}

/// The result starts from an adapter's, and is kept for the backward pass.
void swigluOfAKeptResult(FusionCase &own) {
  own.addGroups();
  own.add("x", {own.rows, own.depth});
  own.add("w", {own.depth, 2 * own.width});
  own.add("bias", {2 * own.width});
  own.add("c", {own.rows, 2 * own.width});
  own.add("y", {own.rows, own.width});
  own.task.setExtent("tokens", own.filled);
  own.write(swigluKernel, R"(
      exec.gemm %x, %w -> %c bias %bias
          {accumulate, graph.extent = #graph.extent<name = "tokens", size = $M>} : !x, !w, !c, !bias
      exec.launch @swiglu(%c, %limit) -> (%y)
          {graph.extent = #graph.extent<name = "tokens", size = $M>} : (!c, memref<i32>) -> !y)");
  own.expectAgreement({"c", "y"}, own.filled, 1);
}

void lowRankTermAndSwiglu(FusionCase &own) {
  int64_t rank = own.unit * own.draw(1, 160 / own.unit);
  bool transposes = own.draw(0, 1) == 1;
  own.addGroups();
  own.add("x", {own.rows, own.depth});
  own.add("w", {2 * own.width, own.depth});
  own.addWhole("h", {own.rows, rank});
  own.addWhole("b", {transposes ? 2 * own.width : rank, transposes ? rank : 2 * own.width});
  own.add("c", {own.rows, 2 * own.width});
  own.add("y", {own.rows, own.width});
  own.task.setExtent("tokens", own.filled);
  own.keepsOrder = false;
  own.write(swigluKernel,
            fmt::format(R"(
      exec.gemm %h, %b -> %c {{{0} {1}}} : !h, !b, !c
      exec.gemm %x, %w -> %c {{accumulate, transpose_b, {1}}} : !x, !w, !c
      exec.launch @swiglu(%c, %limit) -> (%y) {{{1}}} : (!c, memref<i32>) -> !y)",
                        transposes ? "transpose_b," : "",
                        R"(graph.extent = #graph.extent<name = "tokens", size = $M>)"));
  own.expectAgreement({"c", "y"}, own.filled, 1);
}

void groupedLowRankTerm(FusionCase &own) {
  int64_t rank = own.unit * own.draw(1, 48 / own.unit);
  own.addGroups();
  own.add("x", {own.rows, own.depth});
  own.add("w", {FusionCase::groups, own.depth, own.width});
  own.addWhole("h", {own.rows, rank});
  own.addWhole("b", {FusionCase::groups, rank, own.width});
  own.add("c", {own.rows, own.width});
  own.keepsOrder = false;
  own.write("", R"(
      exec.grouped_gemm %h, %b, %offsets -> %c {mean_rows = $M} : !h, !b, !offsets, !c
      exec.grouped_gemm %x, %w, %offsets -> %c {accumulate, mean_rows = $M} : !x, !w, !offsets, !c)");
  own.expectAgreement({"c"}, own.filled, 1);
}

/// As an expert's gradient has it: one output lies over the result, and one sums each row.
void gradientWithRowSums(FusionCase &own) {
  own.addGroups();
  own.add("x", {own.rows, own.depth});
  own.add("w", {FusionCase::groups, own.depth, own.width});
  own.add("saved", {own.rows, 2 * own.width});
  own.add("c", {own.rows, own.width});
  own.add("y", {own.rows, own.width});
  own.add("sums", {own.rows}, Element::F32);
  own.write(R"(
      exec.kernel @gradient [!saved, !c, memref<i32>] -> [!c, !sums, !y] overwrites [1, -1, -1]
          alignment 16 attributes {limit = $M} {
      ^bb0(%saved: tensor<$Mx$Nxbf16>, %c: !t, %limit: tensor<i32>):
        %parts:2 = graph.split %saved along 1 : tensor<$Mx$Nxbf16> -> !t, !t
        %gate = arith.extf %parts#0 : !t to !f
        %up = arith.extf %parts#1 : !t to !f
        %d = arith.extf %c : !t to !f
        %first = arith.mulf %d, %up : !f
        %second = arith.mulf %d, %gate : !f
        %sums = graph.reduce sum %first [1] : !f -> tensor<$Mxf32>
        %over = arith.truncf %first : !f to !t
        %y = arith.truncf %second : !f to !t
        graph.yield %over, %sums, %y : !t, tensor<$Mxf32>, !t
      })",
            R"(
      exec.grouped_gemm %x, %w, %offsets -> %c {mean_rows = $M} : !x, !w, !offsets, !c
      exec.launch @gradient(%saved, %c, %limit) -> (%c, %sums, %y)
          : (!saved, !c, memref<i32>) -> (!c, !sums, !y))");
  own.expectAgreement({"c", "sums", "y"}, own.filled, 2);
}

void residualAddBeforeANorm(FusionCase &own) {
  own.add("x", {own.rows, own.depth});
  own.add("w", {own.width, own.depth});
  own.add("residual", {own.rows, own.width});
  own.add("c", {own.rows, own.width});
  own.add("y", {own.rows, own.width});
  own.write(R"(
      exec.kernel @norm [!residual, !c] -> [!y, !c] overwrites [-1, 1] alignment 16 {
      ^bb0(%residual: !t, %c: !t):
        %old = arith.extf %residual : !t to !f
        %change = arith.extf %c : !t to !f
        %sum = arith.addf %old, %change : !f
        %y = arith.truncf %sum : !f to !t
        %new = arith.extf %y : !t to !f
        %squares = arith.mulf %new, %new : !f
        %sums = graph.reduce sum %squares [1] : !f -> tensor<$Mxf32>
        %factors = math.rsqrt %sums : tensor<$Mxf32>
        %repeated = graph.broadcast %factors [0] : tensor<$Mxf32> -> !f
        %scaled = arith.mulf %new, %repeated : !f
        %normed = arith.truncf %scaled : !f to !t
        graph.yield %y, %normed : !t, !t
      })",
            R"(
      exec.gemm %x, %w -> %c {transpose_b} : !x, !w, !c
      exec.launch @norm(%residual, %c) -> (%y, %c) : (!residual, !c) -> (!y, !c))");
  own.expectAgreement({"c", "y"}, own.rows, 2);
}

/// Two 4-bit codes come from each word, and share a scale.
void decodedWeights(FusionCase &own) {
  int64_t words = own.width * own.depth / 2;
  bool transposes = own.draw(0, 1) == 1;
  Tensor &codes = own.add("codes", {words}, Element::I32);
  for (int64_t word = 0; word < words; ++word)
    codes.set(word, own.draw(0, 255));
  own.add("scales", {words}, Element::F32);
  own.add("x", {own.rows, own.depth});
  own.addTemporary("w", transposes ? std::vector{own.width, own.depth}
                                   : std::vector{own.depth, own.width});
  own.add("c", {own.rows, own.width}, Element::F32);
  own.write(fmt::format(R"(
      !words = tensor<{0}x2xi32>
      !reals = tensor<{0}x2xf32>
      !pairs = memref<{0}x2xbf16>
      exec.kernel @decode [!codes, !scales] -> [!pairs] overwrites [-1] alignment 16 {{
      ^bb0(%codes: tensor<{0}xi32>, %scales: tensor<{0}xf32>):
        %place = graph.iota 1 : !words
        %four = arith.constant dense<4> : !words
        %mask = arith.constant dense<15> : !words
        %shift = arith.muli %place, %four : !words
        %word = graph.broadcast %codes [0] : tensor<{0}xi32> -> !words
        %shifted = arith.shrui %word, %shift : !words
        %code = arith.andi %shifted, %mask : !words
        %level = arith.sitofp %code : !words to !reals
        %scale = graph.broadcast %scales [0] : tensor<{0}xf32> -> !reals
        %wide = arith.mulf %level, %scale : !reals
        %w = arith.truncf %wide : !reals to tensor<{0}x2xbf16>
        graph.yield %w : tensor<{0}x2xbf16>
      }})",
                        words),
            fmt::format(R"(
      %pairs = exec.view %w_bytes[0] : memref<{}xi8> -> !pairs
      exec.launch @decode(%codes, %scales) -> (%pairs) : (!codes, !scales) -> !pairs
      exec.gemm %x, %w -> %c {} : !x, !w, !c)",
                        4 * words, transposes ? "{transpose_b}" : ""));
  own.expectAgreement({"c"}, own.rows, 1);
}

/// Both operands have a prologue, and the computed one is NaN after the last group.
void gatheredWeightGradient(FusionCase &own) {
  own.addGroups();
  own.addGather();
  Tensor &x = own.add("x", {own.rows, own.width});
  for (int64_t i = own.filled * own.width; i < x.size; ++i)
    x.set(i, NAN);
  own.addTemporary("squares", {own.rows, own.width});
  own.add("c", {FusionCase::groups, own.width, own.depth}, Element::F32);
  own.write(R"(
      exec.kernel @square [!x] -> [!squares] overwrites [-1] alignment 16 {
      ^bb0(%x: !t):
        %wide = arith.extf %x : !t to !f
        %square = arith.mulf %wide, %wide : !f
        %y = arith.truncf %square : !f to !t
        graph.yield %y : !t
      })",
            R"(
      exec.launch @square(%x) -> (%squares) : (!x) -> !squares
      exec.grouped_gemm %squares, %gathered, %offsets -> %c {sums_rows, accumulate, mean_rows = $M}
          : !squares, !gathered, !offsets, !c)");
  own.expectAgreement({"c"}, FusionCase::groups, 1);
}

struct FusionKind {
  const char *name;
  void (*check)(FusionCase &);
  /// In `tensorCoreChips`.
  size_t chip;
};

class FusedMatmul : public testing::TestWithParam<FusionKind> {};

TEST_P(FusedMatmul, GivesWhatItsCommandsGive) {
  const char *draws = std::getenv("LFC_DRAWS");
  size_t chips = tensorCoreChips.size(), first = GetParam().chip;
  for (size_t draw = 0; draw < (draws ? std::stoi(draws) * chips : 1); ++draw) {
    const std::string &chip = tensorCoreChips[(first + draw) % chips];
    SCOPED_TRACE(chip);
    FusionCase own(chip, first + draw + draw / chips, /*isLarge=*/draw / chips % 2 == 1);
    GetParam().check(own);
  }
}

const FusionKind fusionKinds[] = {
    {"GatherAndSwiglu", gatherAndSwiglu, 1},
    {"SwigluOfAKeptResult", swigluOfAKeptResult, 0},
    {"LowRankTermAndSwiglu", lowRankTermAndSwiglu, 1},
    {"GroupedLowRankTerm", groupedLowRankTerm, 2},
    {"GradientWithRowSums", gradientWithRowSums, 2},
    {"ResidualAddBeforeANorm", residualAddBeforeANorm, 4},
    {"DecodedWeights", decodedWeights, 3},
    {"GatheredWeightGradient", gatheredWeightGradient, 1},
};

INSTANTIATE_TEST_SUITE_P(, FusedMatmul, testing::ValuesIn(fusionKinds),
                         [](const auto &info) { return info.param.name; });

} // namespace
} // namespace lfc::test
