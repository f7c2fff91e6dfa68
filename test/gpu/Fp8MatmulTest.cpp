// FP8 matmuls, and epilogues that quantize, against their definitions. The operands are so coarse
// that every sum is exact, so every bit must agree. LFC_DRAWS=N draws N sizes of each kind.

#include "test/gpu/Task.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <random>

namespace lfc::test {
namespace {

struct Fp8Kind {
  const char *name, *chip;
  /// Of b.
  std::string_view scaling;
  bool isGrouped = false;
  /// Into how many parts an epilogue cuts the result, to quantize their product; 0 for none.
  int64_t parts = 0;
};

class Fp8Case {
public:
  Fp8Case(const Fp8Kind &kind, unsigned seed)
      : kind(kind), generator(seed), rows(16 * draw(5, 10)), depth(16 * draw(7, 18)),
        width(kind.parts > 1 ? block * draw(1, 2) : 16 * draw(5, 17)),
        columns(width * std::max<int64_t>(kind.parts, 1)), groups(kind.isGrouped ? 3 : 1),
        filled(kind.isGrouped ? draw(rows / 2, rows) : rows), firstGroup(draw(0, filled)),
        task(kind.chip, seed % 2 == 0 ? 1 : 32) {}

  void check() {
    SCOPED_TRACE(fmt::format("{} x {} x {}", rows, columns, depth));
    addMatmul();
    if (kind.parts > 0)
      addEpilogue();
    std::map<std::string, Tensor> before = tensors;
    for (Engine engine : task.engines()) {
      SCOPED_TRACE(nameOf(engine));
      for (auto &[name, tensor] : tensors)
        tensor = before.at(name);
      EXPECT_EQ(task.run(engine), 1);
      for (const auto &[name, wanted] : expected)
        for (int64_t i = 0; i < wanted.size; ++i) {
          double found = tensors.at(name).get(i);
          // What is NaN was not to be written.
          ASSERT_TRUE(found == wanted.get(i) || (std::isnan(found) && std::isnan(wanted.get(i))))
              << name << " has " << found << " at element " << i << ", not " << wanted.get(i);
        }
    }
  }

private:
  static constexpr int64_t block = 128;
  static int64_t blocks(int64_t size) { return (size + block - 1) / block; }

  static double roundedToBf16(double value) {
    int exponent = 0;
    double fraction = std::frexp(value, &exponent);
    return std::ldexp(std::nearbyint(fraction * 256), exponent - 8);
  }

  int64_t draw(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(generator() % (most - least + 1));
  }

  Tensor &add(const std::string &name, Element element, const std::vector<int64_t> &shape) {
    Tensor &tensor = tensors.emplace(name, Tensor(element, shape)).first->second;
    task.declare(name, tensor);
    return tensor;
  }

  /// Returns what it must come to hold.
  Tensor &addResult(const std::string &name, Element element, const std::vector<int64_t> &shape) {
    return expected.emplace(name, add(name, element, shape)).first->second;
  }

  const Tensor &addValues(const std::string &name, const std::vector<int64_t> &shape) {
    Tensor &tensor = add(name, Element::E4m3, shape);
    for (int64_t i = 0; i < tensor.size; ++i)
      tensor.set(i, static_cast<double>(draw(-8, 8)) / 4);
    return tensor;
  }

  /// Returns the scale of a group's line, at some depth.
  std::function<double(int64_t, int64_t, int64_t)>
  addScales(const std::string &name, std::string_view scaling, int64_t lines) {
    int64_t along = blocks(depth), padded = (along + 3) / 4 * 4;
    std::vector<int64_t> shape = {1}, steps = {0, 0, 0};
    if (scaling == "lines" && kind.isGrouped)
      shape = {lines, along}, steps = {0, along, 1};
    else if (scaling == "lines")
      shape = {along, lines}, steps = {0, 1, lines};
    else if (scaling == "squares" && kind.isGrouped)
      shape = {groups, blocks(lines), along}, steps = {blocks(lines) * along, along, 1};
    else if (scaling == "squares")
      shape = {blocks(lines), padded}, steps = {0, padded, 1};
    Tensor &tensor = add(name, Element::F32, shape);
    for (int64_t i = 0; i < tensor.size; ++i)
      tensor.set(i, std::ldexp(1, static_cast<int>(draw(-3, -1))));
    if (scaling == "tensor")
      task.addCommands(
          fmt::format("%{0}_one = exec.view %{0}_bytes[0] : memref<4xi8> -> memref<f32>", name));
    return [&tensor, steps, height = scaling == "squares" ? block : 1](int64_t group, int64_t line,
                                                                       int64_t k) {
      return tensor.get(group * steps[0] + line / height * steps[1] + k / block * steps[2]);
    };
  }

  void addMatmul() {
    const Tensor &a = addValues("a", {rows, depth});
    const Tensor &b = addValues("b", kind.isGrouped ? std::vector{groups, columns, depth}
                                                    : std::vector{columns, depth});
    auto scaleOfA = addScales("sa", kind.scaling == "tensor" ? "tensor" : "lines", rows);
    auto scaleOfB = addScales("sb", kind.scaling, columns);
    // As a weight's gradient is.
    bool isF32 = kind.scaling == "lines";
    Tensor &c = addResult("c", isF32 ? Element::F32 : Element::Bf16, {rows, columns});
    std::vector<double> left = a.values(), right = b.values();
    for (int64_t i = 0; i < filled * columns; ++i) {
      int64_t row = i / columns, column = i % columns, group = row < firstGroup ? 0 : groups - 1;
      double total = 0;
      for (int64_t first = 0; first < depth; first += block) {
        double sum = 0;
        for (int64_t k = first; k < std::min(depth, first + block); ++k)
          sum += left[row * depth + k] * right[(group * columns + column) * depth + k];
        total += sum * scaleOfA(group, row, first) * scaleOfB(group, column, first);
      }
      c.set(i, isF32 ? total : roundedToBf16(total));
    }

    if (kind.isGrouped) {
      Tensor &offsets = add("offsets", Element::I32, {groups + 1});
      for (int64_t group = 0; group <= groups; ++group)
        offsets.set(group, group == 0 ? 0 : group == groups ? filled : firstGroup);
      task.addCommands(fmt::format(R"(
          %limit = exec.view %offsets_bytes[12] : memref<16xi8> -> memref<i32>
          exec.grouped_gemm %a, %b, %offsets -> %c scales %sa, %sb {{transpose_b, mean_rows = {}}}
              : !a, !b, !offsets, !c, !sa, !sb)",
                                   rows));
    } else if (kind.scaling == "tensor") {
      task.addCommands("exec.gemm %a, %b -> %c scales %sa_one, %sb_one by tensor {transpose_b}"
                       " : !a, !b, !c, memref<f32>, memref<f32>");
    } else {
      task.addCommands(fmt::format(
          "exec.gemm %a, %b -> %c scales %sa, %sb by {} {{transpose_b}} : !a, !b, !c, !sa, !sb",
          kind.scaling));
    }
  }

  /// Adds the outputs `name` and `name`_scales, of `count` lines of `length`.
  void expectLines(const std::string &name, int64_t count, int64_t written, int64_t length,
                   const std::function<double(int64_t, int64_t)> &element) {
    Tensor &values = addResult(name, Element::E4m3, {count, length});
    Tensor &scales = addResult(name + "_scales", Element::F32,
                               kind.isGrouped ? std::vector{count, blocks(length)}
                                              : std::vector{blocks(length), count});
    for (int64_t line = 0; line < written; ++line)
      for (int64_t number = 0; number < blocks(length); ++number) {
        int64_t first = number * block, end = std::min(length, first + block);
        double most = 0;
        for (int64_t i = first; i < end; ++i)
          most = std::max(most, std::abs(element(line, i)));
        double scale = std::exp2(std::ceil(std::log2(most / 448)));
        scales.set(kind.isGrouped ? line * blocks(length) + number : number * count + line, scale);
        for (int64_t i = first; i < end; ++i)
          values.set(line * length + i, element(line, i) / scale);
      }
  }

  /// An expert's rows have lines alone. Others' are quantized by columns too.
  void addEpilogue() {
    const Tensor &c = expected.at("c");
    auto product = [&](int64_t row, int64_t column) {
      return c.get(row * columns + column) * c.get(row * columns + columns - width + column);
    };
    expectLines("q", rows, filled, width, product);
    if (!kind.isGrouped)
      expectLines("t", width, width, rows,
                  [&](int64_t column, int64_t row) { return product(row, column); });

    auto tensorOf = [&](const std::string &name) {
      const Tensor &own = tensors.at(name);
      return fmt::format("tensor<{}x{}>", fmt::join(own.shape, "x"), nameOf(own.element));
    };
    std::string whole = fmt::format("tensor<{}x{}xf32>", rows, columns);
    std::string part = fmt::format("tensor<{}x{}xf32>", rows, width);
    std::string body = fmt::format("%wide = arith.extf %c : {} to {}\n", tensorOf("c"), whole);
    body += kind.parts == 1 ? fmt::format("%y = arith.mulf %wide, %wide : {}\n", part)
                            : fmt::format("%parts:2 = graph.split %wide along 1 : {0} -> {1}, {1}\n"
                                          "%y = arith.mulf %parts#0, %parts#1 : {1}\n",
                                          whole, part);
    std::vector<std::string> outputs, types, tensorTypes;
    for (const std::string &name :
         kind.isGrouped ? std::vector<std::string>{"q"} : std::vector<std::string>{"q", "t"}) {
      body += fmt::format(
          "%{0}, %{0}_scales = graph.quantize %y by lines {1} : ({2}) -> ({3}, {4})\n", name,
          kind.isGrouped ? "{grouped}"
          : name == "t"  ? "{transposed}"
                         : "",
          part, tensorOf(name), tensorOf(name + "_scales"));
      for (const std::string &own : {name, name + "_scales"}) {
        outputs.push_back("%" + own);
        types.push_back("!" + own);
        tensorTypes.push_back(tensorOf(own));
      }
    }
    std::string inputs = kind.isGrouped ? "!c, memref<i32>" : "!c";
    task.addKernels(
        fmt::format("exec.kernel @quantize [{}] -> [{}] overwrites [{}] alignment 16 {} {{\n"
                    "^bb0(%c: {}{}):\n{}graph.yield {} : {}\n}}",
                    inputs, fmt::join(types, ", "), fmt::join(std::vector(types.size(), -1), ", "),
                    kind.isGrouped ? fmt::format("attributes {{limit = {}}}", rows) : "",
                    tensorOf("c"), kind.isGrouped ? ", %limit: tensor<i32>" : "", body,
                    fmt::join(outputs, ", "), fmt::join(tensorTypes, ", ")));
    task.addCommands(fmt::format("exec.launch @quantize(%c{}) -> ({}) : ({}) -> ({})",
                                 kind.isGrouped ? ", %limit" : "", fmt::join(outputs, ", "), inputs,
                                 fmt::join(types, ", ")));
  }

  const Fp8Kind &kind;
  std::mt19937 generator;
  int64_t rows, depth, width, columns, groups;
  /// Where the groups end. The second is empty.
  int64_t filled, firstGroup;
  Task task;
  std::map<std::string, Tensor> tensors, expected;
};

class Fp8Matmul : public testing::TestWithParam<Fp8Kind> {};

TEST_P(Fp8Matmul, MatchesTheDefinition) {
  const char *draws = std::getenv("LFC_DRAWS");
  for (int draw = 0; draw < (draws ? std::stoi(draws) : 1); ++draw)
    Fp8Case(GetParam(), draw + std::string_view(GetParam().name).size()).check();
}

const Fp8Kind fp8Kinds[] = {
    {"WithOneScale", "cuda:sm_89", "tensor"},
    {"WithSquares", "cuda:sm_90", "squares"},
    {"WithLines", "cuda:sm_90", "lines"},
    {"Quantized", "cuda:sm_89", "tensor", false, 1},
    {"GatedAndQuantized", "cuda:sm_90", "squares", false, 2},
    {"OfExpertsQuantized", "cuda:sm_90", "squares", true, 1},
};

INSTANTIATE_TEST_SUITE_P(, Fp8Matmul, testing::ValuesIn(fp8Kinds),
                         [](const auto &info) { return info.param.name; });

} // namespace
} // namespace lfc::test
