// Floating-point arithmetic, comparisons and conversions. A result is computed in f64 and rounded
// to its type, so approximate instructions are more exact than a GPU's.

#include "test/ptx/Block.h"
#include "test/ptx/Decoder.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace lfc::ptx {
namespace {

struct Reals {
  double a, b, c;
};

struct FloatingForm {
  std::string_view name;
  double (*compute)(Reals);
};

/// These take -0 to be less than +0.
double least(Reals x) {
  return x.a == x.b && std::signbit(x.a) ? x.a : x.a == x.b ? x.b : std::fmin(x.a, x.b);
}
double greatest(Reals x) { return -least({-x.a, -x.b}); }

constexpr FloatingForm floatingForms[] = {
    {"add", [](Reals x) { return x.a + x.b; }},
    {"sub", [](Reals x) { return x.a - x.b; }},
    {"mul", [](Reals x) { return x.a * x.b; }},
    {"div", [](Reals x) { return x.a / x.b; }},
    {"fma", [](Reals x) { return std::fma(x.a, x.b, x.c); }},
    {"neg", [](Reals x) { return -x.a; }},
    {"abs", [](Reals x) { return std::abs(x.a); }},
    {"copysign", [](Reals x) { return std::copysign(x.b, x.a); }},
    {"min", least},
    {"max", greatest},
    {"rcp", [](Reals x) { return 1 / x.a; }},
    {"sqrt", [](Reals x) { return std::sqrt(x.a); }},
    {"rsqrt", [](Reals x) { return 1 / std::sqrt(x.a); }},
    {"ex2", [](Reals x) { return std::exp2(x.a); }},
    {"lg2", [](Reals x) { return std::log2(x.a); }},
    {"sin", [](Reals x) { return std::sin(x.a); }},
    {"cos", [](Reals x) { return std::cos(x.a); }},
    {"tanh", [](Reals x) { return std::tanh(x.a); }},
};

double flushed(const Instruction &in, double value) {
  bool flushes = in.has(Instruction::FlushesToZero) && std::abs(value) < FLT_MIN;
  return flushes ? std::copysign(0.0, value) : value;
}

double readReal(const Instruction &in, Warp &warp, size_t operand, int lane, int element) {
  Type type = in.sourceType;
  uint64_t bits = warp.operand(in, operand)[lane];
  if (type.isFloat())
    return flushed(in, decodeFloat(type, bits, element));
  // Through f64, a 64-bit integer would be rounded twice.
  bool isSigned = type.kind == Type::Signed;
  auto exact = isSigned ? static_cast<long double>(static_cast<int64_t>(type.extend(bits)))
                        : static_cast<long double>(type.extend(bits));
  bool isNearestF32 = in.type == f32Type && in.rounding == Rounding::Nearest;
  return isNearestF32 ? static_cast<float>(exact) : static_cast<double>(exact);
}

uint64_t encodeResult(const Instruction &in, double value, int element) {
  if (in.has(Instruction::Saturates))
    value = value > 0 ? std::min(value, 1.0) : 0;
  if (in.has(Instruction::Relu) && value < 0)
    value = 0;
  return encodeFloat(in.type, flushed(in, value), in.rounding, in.has(Instruction::StaysFinite))
         << element * in.type.bits;
}

bool floatingOp(const Instruction &in, Warp &warp, Lanes lanes) {
  forEachLane(lanes, [&](int lane) {
    uint64_t result = 0;
    for (int element = 0; element < in.type.count; ++element) {
      Reals x{readReal(in, warp, 1, lane, element), readReal(in, warp, 2, lane, element),
              readReal(in, warp, 3, lane, element)};
      bool isNan = in.has(Instruction::KeepsNan) && std::isunordered(x.a, x.b);
      result |= encodeResult(in, isNan ? NAN : floatingForms[in.variant].compute(x), element);
    }
    warp.operand(in, 0)[lane] = result;
  });
  return true;
}

/// Most of a kernel's arithmetic takes this shorter way.
template <auto Compute>
bool plainF32Op(const Instruction &in, Warp &warp, Lanes lanes) {
  Register &result = warp.operand(in, 0);
  const Register &a = warp.operand(in, 1), &b = warp.operand(in, 2), &c = warp.operand(in, 3);
  forEachLane(lanes, [&](int lane) {
    result[lane] = bitsOf(Compute(asFloat(a[lane]), asFloat(b[lane]), asFloat(c[lane])));
  });
  return true;
}

uint64_t toInteger(Type type, double value) {
  if (std::isnan(value))
    return 0;
  bool isSigned = type.kind == Type::Signed;
  double limit = std::ldexp(1, type.bits - isSigned);
  if (value >= limit)
    return UINT64_MAX >> (64 - type.bits + isSigned);
  return isSigned ? static_cast<int64_t>(std::max(value, -limit))
                  : static_cast<uint64_t>(std::max(value, 0.0));
}

/// Of two sources, the first becomes the high half.
bool convertReal(const Instruction &in, Warp &warp, Lanes lanes) {
  bool packs = in.type.count > in.sourceType.count;
  forEachLane(lanes, [&](int lane) {
    uint64_t result = 0;
    for (int element = 0; element < in.type.count; ++element) {
      double value = readReal(in, warp, packs ? 2 - element : 1, lane, packs ? 0 : element);
      if (in.has(Instruction::RoundsToInteger))
        value = roundToInteger(value, in.rounding);
      result |= in.type.isFloat() ? encodeResult(in, value, element) : toInteger(in.type, value);
    }
    warp.operand(in, 0)[lane] = result;
  });
  return true;
}

/// The variant has a bit for each outcome that makes it true: less, equal, greater and unordered.
bool compareReals(const Instruction &in, Warp &warp, Lanes lanes) {
  const std::vector<int> &results = in.operands[0].slots;
  forEachLane(lanes, [&](int lane) {
    for (int element = 0; element < in.type.count; ++element) {
      double a = readReal(in, warp, 1, lane, element), b = readReal(in, warp, 2, lane, element);
      int outcome = a < b ? 0 : a == b ? 1 : a > b ? 2 : 3;
      warp.registers[results[element]][lane] = in.variant >> outcome & 1;
    }
  });
  return true;
}

} // namespace

Handler decodeFloating(Opcode &opcode, Instruction &in) {
  if (!in.type.isFloat() && !in.sourceType.isFloat())
    return nullptr;
  in.flags |= opcode.take("ftz") ? Instruction::FlushesToZero : 0;
  if (opcode.name == "setp") {
    in.variant = 1 + opcode.takeOneOf({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu",
                                       "equ", "leu", "gtu", "neu", "geu"});
    return in.variant && in.operands.at(0).slots.size() == in.type.count ? compareReals : nullptr;
  }

  in.flags |= opcode.take("sat") && in.type.isFloat() ? Instruction::Saturates : 0;
  in.flags |= opcode.take("satfinite") ? Instruction::StaysFinite : 0;
  in.flags |= opcode.take("relu") ? Instruction::Relu : 0;
  in.flags |= opcode.take("NaN") ? Instruction::KeepsNan : 0;
  int rounding = opcode.takeOneOf({"rn", "rz", "rm", "rp", "rni", "rzi", "rmi", "rpi"});
  in.flags |= rounding >= 4 ? Instruction::RoundsToInteger : 0;
  in.rounding = static_cast<Rounding>(std::max(rounding, 0) % 4);
  if (opcode.name == "cvt")
    return convertReal;

  opcode.ignore({"approx", "full"});
  if (in.type == f32Type && !in.flags && in.rounding == Rounding::Nearest) {
    if (opcode.name == "add")
      return plainF32Op<[](float a, float b, float) { return a + b; }>;
    if (opcode.name == "sub")
      return plainF32Op<[](float a, float b, float) { return a - b; }>;
    if (opcode.name == "mul")
      return plainF32Op<[](float a, float b, float) { return a * b; }>;
    if (opcode.name == "fma")
      return plainF32Op<[](float a, float b, float c) { return std::fma(a, b, c); }>;
  }
  const auto *form = std::ranges::find(floatingForms, opcode.name, &FloatingForm::name);
  in.variant = static_cast<int>(form - floatingForms);
  bool isModelled = form != std::end(floatingForms) && in.type == in.sourceType &&
                    (opcode.name == "fma" || in.operands.size() <= 3) &&
                    (in.type.bits < 64 || in.rounding == Rounding::Nearest);
  return isModelled ? floatingOp : nullptr;
}

} // namespace lfc::ptx
