#include "test/ptx/Types.h"

#include <algorithm>
#include <cmath>

namespace lfc::ptx {
namespace {

struct FloatFormat {
  int fractionBits, leastExponent;
  /// The bits of the largest finite number.
  uint64_t largest;
};

FloatFormat formatOf(Type type) {
  if (type.kind == Type::E4m3)
    return {3, -6, 0x7e};
  if (type.kind == Type::Bf16)
    return {7, -126, 0x7f7f};
  return type.bits == 16 ? FloatFormat{10, -14, 0x7bff} : FloatFormat{23, -126, 0x7f7fffff};
}

} // namespace

std::optional<Type> typeNamed(std::string_view name) {
  uint8_t count = 1;
  if (name.ends_with("x2")) {
    name.remove_suffix(2);
    count = 2;
  }
  if (name == "pred")
    return Type{Type::Unsigned, 1};
  if (name == "bf16")
    return Type{Type::Bf16, 16, count};
  if (name == "e4m3")
    return Type{Type::E4m3, 8, count};
  if (name.empty())
    return std::nullopt;
  std::string_view size = name.substr(1);
  uint8_t bits = size == "8" ? 8 : size == "16" ? 16 : size == "32" ? 32 : size == "64" ? 64 : 0;
  if (bits >= 16 && name[0] == 'f')
    return Type{Type::Ieee, bits, count};
  if (bits == 0 || count != 1 || (name[0] != 'b' && name[0] != 'u' && name[0] != 's'))
    return std::nullopt;
  return Type{name[0] == 's' ? Type::Signed : Type::Unsigned, bits};
}

double decodeFloat(Type type, uint64_t bits, int index) {
  bits >>= index * type.bits;
  if (type.bits == 64)
    return std::bit_cast<double>(bits);
  if (type.bits == 32 || type.kind == Type::Bf16)
    return asFloat(bits << (32 - type.bits));
  auto [fractionBits, leastExponent, largest] = formatOf(type);
  uint64_t sign = uint64_t{1} << (type.bits - 1), magnitude = bits & (sign - 1);
  int binade = std::max(static_cast<int>(magnitude >> fractionBits) - 1, 0);
  double value = std::ldexp(magnitude - (static_cast<uint64_t>(binade) << fractionBits),
                            leastExponent + binade - fractionBits);
  if (magnitude > largest)
    value = type.kind != Type::E4m3 && magnitude == largest + 1 ? INFINITY : NAN;
  return bits & sign ? -value : value;
}

uint64_t encodeFloat(Type type, double value, Rounding rounding, bool staysFinite) {
  if (type.bits == 64)
    return std::bit_cast<uint64_t>(value);
  uint64_t signBit = uint64_t{1} << (type.bits - 1), sign = std::signbit(value) ? signBit : 0;
  if (std::isnan(value))
    return signBit - 1;
  if (type.bits == 32 && rounding == Rounding::Nearest && !staysFinite)
    return bitsOf(static_cast<float>(value));
  auto [fractionBits, leastExponent, largest] = formatOf(type);
  if (std::isinf(value))
    return sign | (staysFinite ? largest : largest + 1);
  int exponent = std::max(std::ilogb(value), leastExponent);
  // A fraction that rounds up to the next power of two carries into the exponent.
  uint64_t magnitude = (static_cast<uint64_t>(exponent - leastExponent) << fractionBits) +
                       static_cast<uint64_t>(std::abs(
                           roundToInteger(std::ldexp(value, fractionBits - exponent), rounding)));
  bool mayOverflow =
      rounding == Rounding::Nearest || rounding == (sign ? Rounding::Down : Rounding::Up);
  return sign | std::min(magnitude, mayOverflow && !staysFinite ? largest + 1 : largest);
}

double roundToInteger(double value, Rounding rounding) {
  return rounding == Rounding::Nearest      ? std::nearbyint(value)
         : rounding == Rounding::TowardZero ? std::trunc(value)
         : rounding == Rounding::Down       ? std::floor(value)
                                            : std::ceil(value);
}

} // namespace lfc::ptx
