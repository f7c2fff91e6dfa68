// Each operation that a kernel may use, on all pairs of some awkward numbers.

#include "test/gpu/Harness.h"

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <array>
#include <bit>
#include <cmath>
#include <filesystem>
#include <limits>

namespace lfc::test {
namespace {

using U = uint32_t;
using I = int32_t;

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr float notANumber = std::numeric_limits<float>::quiet_NaN();
// Two of the floats lie halfway between two bf16.
constexpr std::array<float, 8> floats = {0.0F,        -0.0F,   1.00390625F, 1.01171875F,
                                         -2.7182817F, 3.4e38F, -infinity,   notANumber};
constexpr std::array<U, 8> words = {1, 2, 7, 30, 0x7FFFFFFF, 0x80000000, 0xD2511F53, 0xFFFFFFFF};

/// MLIR that makes %r from %a and %b, all of type $T. $<t> is t in that shape: a scalar or a
/// vector.
template <class T>
struct Rule {
  std::string text;
  T (*expected)(T a, T b);
};

std::string comparison(const std::string &op, const std::string &predicate) {
  return fmt::format("%c = arith.{} {}, %a, %b : $T\n%r = arith.{} %c : $<i1> to $T", op, predicate,
                     op == "cmpf" ? "uitofp" : "extui");
}

float nearestBf16(float a, float /*unused*/) {
  int exponent = 0;
  double fraction = std::frexp(a, &exponent);
  double rounded = std::ldexp(std::nearbyint(fraction * 256), exponent - 8);
  return rounded >= 0x1p128 ? infinity : static_cast<float>(rounded);
}

float ieeeMaximum(float a, float b) {
  if (std::isunordered(a, b))
    return notANumber;
  return a == b ? (std::signbit(a) ? b : a) : std::max(a, b);
}

#define RULE(T, text, expression)                                                                  \
  Rule<T> {                                                                                        \
    text, []([[maybe_unused]] T a, [[maybe_unused]] T b) -> T { return expression; }               \
  }
#define BINARY(T, op, expression) RULE(T, "%r = " op " %a, %b : $T", expression)
#define UNARY(op, expression) RULE(float, "%r = " op " %a : $T", expression)

const std::vector<Rule<float>> floatRules = {
    BINARY(float, "arith.addf", a + b),
    BINARY(float, "arith.subf", a - b),
    BINARY(float, "arith.divf", a / b),
    BINARY(float, "arith.maximumf", ieeeMaximum(a, b)),
    BINARY(float, "arith.minimumf", -ieeeMaximum(-a, -b)),
    // These two may return either zero.
    RULE(float, "%m = arith.maxnumf %a, %b : $T\n%r = math.absf %m : $T",
         std::abs(std::fmax(a, b))),
    RULE(float, "%m = arith.minnumf %a, %b : $T\n%r = math.absf %m : $T",
         std::abs(std::fmin(a, b))),
    RULE(float, "%r = arith.mulf %a, %b fastmath<contract> : $T", (a * b)),
    RULE(float, "%r = math.fma %a, %b, %a : $T", std::fma(a, b, a)),
    UNARY("arith.negf", -a),
    UNARY("math.exp", std::exp(a)),
    UNARY("math.log", std::log(a)),
    UNARY("math.tanh", std::tanh(a)),
    UNARY("math.erf", std::erf(a)),
    UNARY("math.sqrt", std::sqrt(a)),
    UNARY("math.rsqrt", 1 / std::sqrt(a)),
    UNARY("math.sin", std::sin(a)),
    UNARY("math.cos", std::cos(a)),
    RULE(float, "%h = arith.truncf %a : $T to $<bf16>\n%r = arith.extf %h : $<bf16> to $T",
         nearestBf16(a, b)),
    RULE(float, "%c = arith.cmpf olt, %a, %b : $T\n%r = arith.select %c, %a, %b : $<i1>, $T",
         a < b ? a : b),
    RULE(float, comparison("cmpf", "false"), 0),
    RULE(float, comparison("cmpf", "oeq"), a == b),
    RULE(float, comparison("cmpf", "ogt"), a > b),
    RULE(float, comparison("cmpf", "oge"), a >= b),
    RULE(float, comparison("cmpf", "olt"), a < b),
    RULE(float, comparison("cmpf", "ole"), a <= b),
    RULE(float, comparison("cmpf", "one"), std::islessgreater(a, b)),
    RULE(float, comparison("cmpf", "ord"), !std::isunordered(a, b)),
    RULE(float, comparison("cmpf", "ueq"), std::isunordered(a, b) || a == b),
    RULE(float, comparison("cmpf", "ugt"), std::isunordered(a, b) || a > b),
    RULE(float, comparison("cmpf", "uge"), std::isunordered(a, b) || a >= b),
    RULE(float, comparison("cmpf", "ult"), std::isunordered(a, b) || a < b),
    RULE(float, comparison("cmpf", "ule"), std::isunordered(a, b) || a <= b),
    RULE(float, comparison("cmpf", "une"), a != b),
    RULE(float, comparison("cmpf", "uno"), std::isunordered(a, b)),
    RULE(float, comparison("cmpf", "true"), 1),
};

std::string shift(const std::string &op) {
  return "%few = arith.shrui %b, %b27 : $T\n%r = arith." + op + " %a, %few : $T";
}

/// The high word of %a, once it is widened.
std::string highWord(const std::string &cast, const std::string &wide, const std::string &back) {
  return fmt::format("%w = arith.{0} %a : $T to $<{1}>\n%by = arith.{0} %b27 : $T to $<{1}>\n"
                     "%s = arith.shrui %w, %by : $<{1}>\n%r = arith.{2} %s : $<{1}> to $T",
                     cast, wide, back);
}

std::string floatBits(const std::string &cast) {
  return "%f = arith." + cast + " %a : $T to $<f32>\n%r = arith.bitcast %f : $<f32> to $T";
}

const std::vector<Rule<U>> integerRules = {
    BINARY(U, "arith.addi", a + b),
    BINARY(U, "arith.subi", a - b),
    BINARY(U, "arith.muli", (a * b)),
    BINARY(U, "arith.divui", a / b),
    BINARY(U, "arith.remui", a % b),
    BINARY(U, "arith.minui", std::min(a, b)),
    BINARY(U, "arith.maxui", std::max(a, b)),
    BINARY(U, "arith.minsi", std::min(I(a), I(b))),
    BINARY(U, "arith.maxsi", std::max(I(a), I(b))),
    BINARY(U, "arith.andi", (a & b)),
    BINARY(U, "arith.ori", a | b),
    BINARY(U, "arith.xori", a ^ b),
    RULE(U, "%r = arith.divsi %a, %b27 : $T", I(a) / 27),
    RULE(U, "%r = arith.remsi %a, %b27 : $T", I(a) % 27),
    RULE(U, shift("shli"), a << (b >> 27)),
    RULE(U, shift("shrui"), a >> (b >> 27)),
    RULE(U, shift("shrsi"), I(a) >> (b >> 27)),
    RULE(U, "%r, %high = arith.mului_extended %a, %b : $T", (a * b)),
    RULE(U, "%low, %r = arith.mului_extended %a, %b : $T", uint64_t{a} * b >> 32),
    RULE(U, highWord("extui", "i64", "trunci"), a >> 27),
    RULE(U, highWord("extsi", "i64", "trunci"), I(a) >> 27),
    RULE(U, highWord("index_castui", "index", "index_castui"), a >> 27),
    RULE(U, highWord("index_cast", "index", "index_cast"), I(a) >> 27),
    RULE(U, "%bit = arith.trunci %a : $T to $<i1>\n%r = arith.extsi %bit : $<i1> to $T", -(a % 2)),
    RULE(U, "%f = arith.bitcast %a : $T to $<f32>\n%r = arith.bitcast %f : $<f32> to $T", a),
    RULE(U, floatBits("uitofp"), std::bit_cast<U>(static_cast<float>(a))),
    RULE(U, floatBits("sitofp"), std::bit_cast<U>(static_cast<float>(I(a)))),
    RULE(U, comparison("cmpi", "eq"), a == b),
    RULE(U, comparison("cmpi", "ne"), a != b),
    RULE(U, comparison("cmpi", "ult"), a < b),
    RULE(U, comparison("cmpi", "ule"), a <= b),
    RULE(U, comparison("cmpi", "ugt"), a > b),
    RULE(U, comparison("cmpi", "uge"), a >= b),
    RULE(U, comparison("cmpi", "slt"), I(a) < I(b)),
    RULE(U, comparison("cmpi", "sle"), I(a) <= I(b)),
    RULE(U, comparison("cmpi", "sgt"), I(a) > I(b)),
    RULE(U, comparison("cmpi", "sge"), I(a) >= I(b)),
};

void replaceAll(std::string &text, const std::string &from, const std::string &to) {
  for (size_t at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size()))
    text.replace(at, from.size(), to);
}

/// One kernel for all `rules`: rule n writes elements [64 n, 64 n + 64) of its third argument.
template <class T>
void addRules(Kernels &kernels, const std::vector<Rule<T>> &rules, int lanes) {
  std::string element = std::is_same_v<T, float> ? "f32" : "i32";
  std::string array = fmt::format("memref<{}x{}>", 64 * rules.size(), element);
  std::string dialect = lanes == 1 ? "memref" : "vector";
  std::string types = array + (lanes == 1 ? "" : ", $T");
  std::string body = fmt::format(R"(
    %always = arith.constant true
    %lanes = arith.constant {2} : index
    %b27 = arith.constant {3} : $<i32>
    %at = arith.muli %id, %lanes : index
    %a = {0}.load %left[%at] : {1}
    %b = {0}.load %right[%at] : {1})",
                                 dialect, types, lanes, lanes == 1 ? "27" : "dense<27>");
  for (size_t n = 0; n < rules.size(); ++n)
    body += fmt::format(R"(
      scf.if %always {{
        {}
        %first = arith.constant {} : index
        %to = arith.addi %first, %at : index
        {}.store %r, %out[%to] : {}
      }})",
                        rules[n].text, 64 * n, dialect, types);
  replaceAll(body, "$T", "$<" + element + ">");
  for (std::string type : {"i1", "i32", "i64", "index", "f32", "bf16"})
    replaceAll(body, "$<" + type + ">",
               lanes == 1 ? type : fmt::format("vector<{}x{}>", lanes, type));
  kernels.add(fmt::format("{}x{}", element, lanes), 2, 32 / lanes,
              fmt::format("(%left: {0}, %right: {0}, %out: {0})", array), body);
}

template <class T>
void checkRules(const std::vector<Rule<T>> &rules, const std::array<T, 8> &numbers) {
  std::vector<T> left, right;
  for (T a : numbers)
    for (T b : numbers) {
      left.push_back(a);
      right.push_back(b);
    }
  for (int lanes : {1, 4}) {
    Kernels kernels;
    addRules(kernels, rules, lanes);
    std::vector<T> out(64 * rules.size());
    kernels.run("", {left.data(), right.data(), out.data()});
    for (size_t at = 0; at < out.size(); ++at) {
      T a = left[at % 64];
      T b = right[at % 64];
      T expected = rules[at / 64].expected(a, b);
      ASSERT_TRUE(std::isnan(expected) ? std::isnan(out[at])
                                       : std::bit_cast<U>(out[at]) == std::bit_cast<U>(expected))
          << rules[at / 64].text << "\ngives " << out[at] << " for " << a << " and " << b;
    }
  }
}

TEST(Printer, ComputesWithFloats) { checkRules(floatRules, floats); }
TEST(Printer, ComputesWithIntegers) { checkRules(integerRules, words); }

void addLanesAndLoops(Kernels &kernels) {
  kernels.add("lanes", 1, 1, "(%out: memref<12xf32>, %halves: memref<3xbf16>)", R"(
    %c0 = arith.constant 0 : index
    %c8 = arith.constant 8 : index
    %v = arith.constant dense<[1.0e-45, -3.0, 0xFF800000]> : vector<3xf32>
    %w = arith.constant dense<[1.0, 0x7FC00000, 4.0]> : vector<3xf32>
    %tiny = vector.extract %v[0] : f32 from vector<3xf32>
    %lowest = vector.extract %v[2] : f32 from vector<3xf32>
    %negative = vector.extract %v[1] : f32 from vector<3xf32>
    %three = arith.negf %negative : f32
    %mixed = vector.shuffle %v, %w [5, 4] : vector<3xf32>, vector<3xf32>
    %number = vector.extract %mixed[0] : f32 from vector<2xf32>
    %nan = vector.extract %mixed[1] : f32 from vector<2xf32>
    %seven = arith.addf %three, %number : f32
    %sum = arith.addf %seven, %number : f32

    // Five rounds of Fibonacci's rule, from a negative counter.
    %from = arith.constant -4 : i32
    %to = arith.constant 5 : i32
    %step = arith.constant 2 : i32
    %pair:2 = scf.for %i = %from to %to step %step iter_args(%x = %three, %y = %number) -> (f32, f32) : i32 {
      %next = arith.addf %x, %y : f32
      scf.yield %next, %x : f32, f32
    }
    %all = vector.from_elements %tiny, %lowest, %three, %sum, %number, %nan, %pair#0, %pair#1 : vector<8xf32>
    vector.store %all, %out[%c0] : memref<12xf32>, vector<8xf32>

    %first = arith.cmpi eq, %id, %c0 : index
    %never = arith.cmpi ne, %id, %c0 : index
    %ones = arith.constant dense<1.0> : vector<4xf32>
    %chosen = scf.if %never -> vector<4xf32> {
      scf.yield %ones : vector<4xf32>
    } else {
      %spread = vector.broadcast %sum : f32 to vector<4xf32>
      scf.yield %spread : vector<4xf32>
    }
    vector.store %chosen, %out[%c8] {alignment = 16} : memref<12xf32>, vector<4xf32>

    %half = arith.constant -0.5 : bf16
    %splat = vector.broadcast %half : bf16 to vector<3xbf16>
    %old = vector.load %halves[%c0] {alignment = 16} : memref<3xbf16>, vector<3xbf16>
    %picked = arith.select %first, %splat, %old : vector<3xbf16>
    vector.store %picked, %halves[%c0] {alignment = 16} : memref<3xbf16>, vector<3xbf16>)");
}

TEST(Printer, MovesLanesAndCarriesLoops) {
  Kernels kernels;
  addLanesAndLoops(kernels);
  alignas(16) std::array<float, 12> out{};
  alignas(16) std::array<uint16_t, 4> halves{};
  kernels.run("lanes", {out.data(), halves.data()});
  EXPECT_THAT(out, testing::ElementsAre(0x1p-149F, -infinity, 3, 11, 4, testing::IsNan(), 44, 27,
                                        11, 11, 11, 11));
  EXPECT_THAT(halves, testing::ElementsAre(0xBF00, 0xBF00, 0xBF00, 0));
}

void addEveryOperation(Kernels &kernels) {
  for (int lanes : {1, 4}) {
    addRules(kernels, floatRules, lanes);
    addRules(kernels, integerRules, lanes);
  }
  addLanesAndLoops(kernels);
}

TEST(Printer, PrintsOnlyWhatNvvmLowersToo) {
  if (cudaToolkit().empty())
    GTEST_SKIP() << "no CUDA toolkit";
  Kernels kernels({.chip = "sm_80"});
  addEveryOperation(kernels);
  EXPECT_THAT(kernels.cubin(), testing::StartsWith("\177ELF"));
}

TEST(Printer, PrintsWhatNvccCompiles) {
  std::string nvcc = cudaToolkit() + "/bin/nvcc";
  if (cudaToolkit().empty() || !std::filesystem::exists(nvcc))
    GTEST_SKIP() << "no nvcc";
  Kernels kernels;
  addEveryOperation(kernels);
  Tensor heads(Element::Bf16, {1, 70, 2, 16});
  kernels.addAttention(heads);
  TemporaryFile source("cu", kernels.source());
  TemporaryFile ptx("ptx", "");
  EXPECT_EQ(
      runProgram({nvcc, "-std=c++17", "-arch=sm_90", "-w", "--ptx", source.path, "-o", ptx.path}),
      0);
}

} // namespace
} // namespace lfc::test
