// PTX's types, and the bits of their values.

#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <string_view>

namespace lfc::ptx {

struct Type {
  /// Untyped bits and predicates count as unsigned.
  enum Kind : uint8_t { Unsigned, Signed, Ieee, Bf16, E4m3 };

  bool isFloat() const { return kind >= Ieee; }
  int bytes() const { return bits * count / 8; }
  /// The value in a register's low bits, sign-extended or zero-extended.
  uint64_t extend(uint64_t value) const {
    int spare = 64 - bits * count;
    return kind == Signed ? static_cast<int64_t>(value << spare) >> spare : value << spare >> spare;
  }
  bool operator==(const Type &) const = default;

  Kind kind = Unsigned;
  uint8_t bits = 64;
  /// 2 for a packed pair, such as bf16x2.
  uint8_t count = 1;
};

constexpr Type f32Type{Type::Ieee, 32};

std::optional<Type> typeNamed(std::string_view name);

enum class Rounding : uint8_t { Nearest, TowardZero, Down, Up };

inline float asFloat(uint64_t bits) { return std::bit_cast<float>(static_cast<uint32_t>(bits)); }
inline uint64_t bitsOf(float value) { return std::bit_cast<uint32_t>(value); }

/// Element `index` of a floating-point register.
double decodeFloat(Type type, uint64_t bits, int index = 0);
/// The bits of one element. With `staysFinite`, what is too large becomes the largest number.
uint64_t encodeFloat(Type type, double value, Rounding rounding = Rounding::Nearest,
                     bool staysFinite = false);
double roundToInteger(double value, Rounding rounding);

} // namespace lfc::ptx
