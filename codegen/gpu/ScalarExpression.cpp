#include "codegen/gpu/ScalarExpression.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/StringSwitch.h"
#include "llvm/Support/Format.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

// A pattern is C++ in which $n stands for operand n, and #n for that integer read as signed. It is
// empty for an operation that has none.

StringRef floatPattern(StringRef op) {
  return llvm::StringSwitch<StringRef>(op)
      .Case("arith.addf", "$0 + $1")
      .Case("arith.subf", "$0 - $1")
      .Case("arith.mulf", "$0 * $1")
      .Case("arith.divf", "$0 / $1")
      .Case("arith.negf", "-$0")
      .Case("arith.maximumf", "maximum($0, $1)")
      .Case("arith.minimumf", "minimum($0, $1)")
      .Case("arith.maxnumf", "fmaxf($0, $1)")
      .Case("arith.minnumf", "fminf($0, $1)")
      .Case("math.absf", "fabsf($0)")
      .Case("math.cos", "cosf($0)")
      .Case("math.erf", "erff($0)")
      .Case("math.exp", "expf($0)")
      .Case("math.exp2", "exp2f($0)")
      .Case("math.fma", "fmaf($0, $1, $2)")
      .Case("math.log", "logf($0)")
      .Case("math.rsqrt", "rsqrtf($0)")
      .Case("math.sin", "sinf($0)")
      .Case("math.sqrt", "sqrtf($0)")
      .Case("math.tanh", "tanhf($0)")
      .Default("");
}

/// The result is converted to its type as it is assigned, which does the casts' work.
StringRef integerPattern(StringRef op) {
  return llvm::StringSwitch<StringRef>(op)
      .Case("arith.addi", "$0 + $1")
      .Case("arith.subi", "$0 - $1")
      .Case("arith.muli", "$0 * $1")
      .Case("arith.divui", "$0 / $1")
      .Case("arith.divsi", "#0 / #1")
      .Case("arith.remui", "$0 % $1")
      .Case("arith.remsi", "#0 % #1")
      .Case("arith.minui", "$0 < $1 ? $0 : $1")
      .Case("arith.maxui", "$0 > $1 ? $0 : $1")
      .Case("arith.minsi", "#0 < #1 ? $0 : $1")
      .Case("arith.maxsi", "#0 > #1 ? $0 : $1")
      .Case("arith.andi", "$0 & $1")
      .Case("arith.ori", "$0 | $1")
      .Case("arith.xori", "$0 ^ $1")
      .Case("arith.shli", "$0 << $1")
      .Case("arith.shrui", "$0 >> $1")
      .Case("arith.shrsi", "#0 >> $1")
      .Cases({"arith.extui", "arith.trunci", "arith.index_castui"}, "$0")
      .Cases({"arith.extsi", "arith.index_cast"}, "#0")
      .Case("arith.uitofp", "float($0)")
      .Case("arith.sitofp", "float(#0)")
      .Default("");
}

StringRef comparisonPattern(arith::CmpIPredicate predicate) {
  return llvm::StringSwitch<StringRef>(stringifyEnum(predicate))
      .Case("eq", "$0 == $1")
      .Case("ne", "$0 != $1")
      .Case("slt", "#0 < #1")
      .Case("sle", "#0 <= #1")
      .Case("sgt", "#0 > #1")
      .Case("sge", "#0 >= #1")
      .Case("ult", "$0 < $1")
      .Case("ule", "$0 <= $1")
      .Case("ugt", "$0 > $1")
      .Case("uge", "$0 >= $1");
}

StringRef comparisonPattern(arith::CmpFPredicate predicate) {
  return llvm::StringSwitch<StringRef>(stringifyEnum(predicate))
      .Case("false", "false")
      .Case("oeq", "$0 == $1")
      .Case("ogt", "$0 > $1")
      .Case("oge", "$0 >= $1")
      .Case("olt", "$0 < $1")
      .Case("ole", "$0 <= $1")
      .Case("one", "$0 < $1 || $0 > $1")
      .Case("ord", "$0 == $0 && $1 == $1")
      .Case("ueq", "!($0 < $1 || $0 > $1)")
      .Case("ugt", "!($0 <= $1)")
      .Case("uge", "!($0 < $1)")
      .Case("ult", "!($0 >= $1)")
      .Case("ule", "!($0 > $1)")
      .Case("une", "$0 != $1")
      .Case("uno", "$0 != $0 || $1 != $1")
      .Case("true", "true");
}

StringRef patternOf(OpResult result) {
  Operation *op = result.getOwner();
  Type from = getElementTypeOrSelf(op->getOperand(0));
  Type to = getElementTypeOrSelf(result);
  if (isa<arith::SelectOp>(op))
    return "$0 ? $1 : $2";
  if (auto compare = dyn_cast<arith::CmpIOp>(op))
    return comparisonPattern(compare.getPredicate());
  if (auto compare = dyn_cast<arith::CmpFOp>(op); compare && from.isF32())
    return comparisonPattern(compare.getPredicate());
  if (isa<arith::MulUIExtendedOp>(op) && from.isInteger(32))
    return result.getResultNumber() == 0 ? "$0 * $1" : "__umulhi($0, $1)";
  if (isa<arith::BitcastOp>(op))
    return from == to ? "$0" : to.isF32() ? "__uint_as_float($0)" : "__float_as_uint($0)";
  if (isa<arith::FPToSIOp>(op) && from.isF32() && to.isInteger(32))
    return "U32(I32($0))";
  if (isa<arith::ExtFOp>(op))
    return "extend($0)";
  if (auto round = dyn_cast<arith::TruncFOp>(op)) {
    auto nearest = arith::RoundingMode::to_nearest_even;
    if (round.getRoundingmode().value_or(nearest) != nearest)
      return "";
    return to.isBF16() ? "roundToBf16($0)" : "roundToE4m3($0)";
  }
  if (from.isBF16() || to.isBF16())
    return "";
  StringRef name = op->getName().getStringRef();
  return from.isF32() ? floatPattern(name) : integerPattern(name);
}

std::string asSigned(Type type, const std::string &operand) {
  return (type.isInteger(1) ? "-I32(" : type.isInteger(32) ? "I32(" : "I64(") + operand + ")";
}

} // namespace

FailureOr<StringRef> spellScalarType(Type type) {
  if (type.isF32())
    return StringRef("float");
  if (type.isBF16())
    return StringRef("Bf16");
  if (isa<Float8E4M3FNType>(type))
    return StringRef("E4m3");
  if (type.isInteger(1))
    return StringRef("bool");
  if (type.isInteger(32))
    return StringRef("U32");
  if (type.isInteger(64) || type.isIndex())
    return StringRef("U64");
  return failure();
}

FailureOr<std::string> spellConstant(Attribute value) {
  if (auto integer = dyn_cast<IntegerAttr>(value)) {
    uint64_t bits = integer.getValue().getZExtValue();
    if (integer.getType().isInteger(1))
      return std::string(bits ? "true" : "false");
    return std::to_string(bits) + (integer.getType().isInteger(32) ? "U" : "ULL");
  }
  auto real = dyn_cast<FloatAttr>(value);
  if (!real)
    return failure();
  APFloat number = real.getValue();
  uint64_t bits = number.bitcastToAPInt().getZExtValue();
  if (real.getType().isBF16())
    return llvm::formatv("Bf16({0:x})", bits).str();
  if (isa<Float8E4M3FNType>(real.getType()))
    return llvm::formatv("E4m3({0:x})", bits).str();
  if (!number.isFinite())
    return llvm::formatv("__uint_as_float({0:x}U)", bits).str();
  // Nine digits identify a float.
  std::string text;
  llvm::raw_string_ostream(text) << llvm::format(number.isNegative() ? "(%#.9gF)" : "%#.9gF",
                                                 real.getValueAsDouble());
  return text;
}

FailureOr<std::string> spellElementwise(OpResult result, ArrayRef<std::string> operands) {
  StringRef pattern = operands.empty() ? "" : patternOf(result);
  if (pattern.empty())
    return failure();
  std::string text;
  for (size_t at = 0; at < pattern.size(); ++at) {
    char letter = pattern[at];
    if (letter != '$' && letter != '#') {
      text += letter;
      continue;
    }
    int operand = pattern[++at] - '0';
    Type type = getElementTypeOrSelf(result.getOwner()->getOperand(operand));
    text += letter == '#' ? asSigned(type, operands[operand]) : operands[operand];
  }
  // An i1 keeps the lowest bit, whereas a bool would ask whether any is set.
  bool wraps = getElementTypeOrSelf(result).isInteger(1) &&
               !isa<arith::CmpIOp, arith::CmpFOp, arith::SelectOp>(result.getOwner());
  return wraps ? "(" + text + ") & 1" : text;
}

} // namespace lfc::codegen
