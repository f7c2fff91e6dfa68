// How `optimizer.state: 8bit` stores a parameter: as the bf16 weight that matmuls read, and one
// 32-bit word. Kernels and the runtime both encode and decode it.
//
//     AdamW   | exp_avg: 11 | exp_avg_sq: 13 | correction: 8 |
//     Muon    |     momentum_buffer: 24      | correction: 8 |
//
// A moment is a small float with an exponent of its own. A scale for each block of elements would
// save a few bits, but blocks would follow the shards, and so the layout would change the model.
//
// A master is an f32 without its lowest 8 bits. The weight is its nearest bf16, with ties away from
// zero, and the correction is the signed difference between their bits. Where matmuls read f32, the
// master is stored whole, and the correction is zero.
//
// Every stored value is an f32 that encodes to the same bits, so a checkpoint in f32 is exact.

#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace lfc {

constexpr uint32_t f32SignBit = 1U << 31;
constexpr int correctionBits = 8;
constexpr uint32_t correctionMask = (1U << correctionBits) - 1;
/// Of an f32's bits, the lowest that a master lacks.
constexpr int masterDroppedBits = 16 - correctionBits;

/// A magnitude's *code* is its f32 bits, less `droppedBits()` at the end and counted from `base()`.
/// Code 0 is zero, and what is too large gets the greatest.
struct PackedField {
  std::string_view name; ///< as checkpoints have it
  int lowestBit, exponentBits, mantissaBits, leastExponent;
  /// The sign is the word's highest bit. A field without one divides the update, so only zero
  /// itself gets code 0.
  bool isSigned;

  constexpr int droppedBits() const { return 23 - mantissaBits; }
  constexpr int32_t base() const { return (leastExponent + 127) << mantissaBits; }
  constexpr int32_t greatestCode() const { return (1 << (exponentBits + mantissaBits)) - 1; }
  constexpr uint32_t mask() const {
    return static_cast<uint32_t>(greatestCode()) << lowestBit | (isSigned ? f32SignBit : 0);
  }
};

/// They hold gradients from 2^-52 to 2^12, and their squares.
inline constexpr std::array<PackedField, 3> packedFields = {{
    {"exp_avg", 21, 6, 4, -52, true},
    {"exp_avg_sq", 8, 7, 6, -104, false},
    {"momentum_buffer", 8, 6, 17, -52, true},
}};

/// Null for a state that has none.
constexpr const PackedField *packedFieldFor(std::string_view name) {
  for (const PackedField &field : packedFields)
    if (field.name == name)
      return &field;
  return nullptr;
}

} // namespace lfc
