// Vectors of the width that this translation unit is compiled for.

#pragma once

#include "runtime/device/host/vector/VectorRoutines.h"

namespace lfc::runtime::host {

// A tile's sums, one row of b and an element of a fill the registers. With LFC_MODELS_AVX512 the
// vectors are AVX-512's on any processor, and lie in memory.
#if defined(__AVX512F__) || defined(LFC_MODELS_AVX512)
constexpr const char *instructionSet = "AVX-512";
constexpr int64_t lanes = 16, tileRows = 8, tileVectors = 3;
#elif defined(__AVX2__)
constexpr const char *instructionSet = "AVX2";
constexpr int64_t lanes = 8, tileRows = 6, tileVectors = 2;
#elif defined(__aarch64__)
constexpr const char *instructionSet = "NEON";
constexpr int64_t lanes = 4, tileRows = 6, tileVectors = 3;
#else
constexpr const char *instructionSet = "SSE2";
constexpr int64_t lanes = 4, tileRows = 4, tileVectors = 2;
#endif
constexpr int64_t tileColumns = tileVectors * lanes;
constexpr int64_t lineBytes = 64, lineFloats = 16;

using Floats = float __attribute__((vector_size(4 * lanes)));
using Ints = int32_t __attribute__((vector_size(4 * lanes)));
using Words = uint32_t __attribute__((vector_size(4 * lanes)));
using HalfWords = uint16_t __attribute__((vector_size(2 * lanes)));
using DoubleWords = uint64_t __attribute__((vector_size(8 * lanes)));

/// The upper half of an f32.
using Bf16 = uint16_t;

static inline int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

static inline Floats splat(float value) { return value - Floats{}; }

static inline Ints laneNumbers() {
  Ints numbers = {};
  for (int lane = 0; lane < lanes; ++lane)
    numbers[lane] = lane;
  return numbers;
}

/// Of all lanes, by halves.
template <typename Vector>
static inline float sumOfLanes(Vector values) {
  if constexpr (sizeof values == 2 * sizeof(float)) {
    return values[0] + values[1];
  } else {
    typedef float Half
        __attribute__((vector_size(sizeof values / 2))); // NOLINT(modernize-use-using)
    Half low, high;
    __builtin_memcpy(&low, &values, sizeof low);
    __builtin_memcpy(&high, reinterpret_cast<const char *>(&values) + sizeof low, sizeof high);
    return sumOfLanes(low + high);
  }
}

static inline Floats load(const float *source) {
  Floats value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

static inline Floats load(const Bf16 *source) {
  HalfWords halves;
  __builtin_memcpy(&halves, source, sizeof halves);
  return __builtin_bit_cast(Floats, __builtin_convertvector(halves, Words) << 16);
}

static inline void store(float *target, Floats value) {
  __builtin_memcpy(target, &value, sizeof value);
}

/// Rounds to nearest, ties to even. A NaN stays one.
static inline void store(Bf16 *target, Floats value) {
  auto bits = __builtin_bit_cast(Words, value);
  Words rounded =
      (bits & 0x7fffffff) > 0x7f800000 ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
  auto halves = __builtin_convertvector(rounded >> 16, HalfWords);
  __builtin_memcpy(target, &halves, sizeof halves);
}

/// Reads `count` elements, at most a vector's; the other lanes are 0.
template <typename Element>
static inline Floats loadFirst(const Element *source, int64_t count) {
  if (count >= lanes) [[likely]]
    return load(source);
  Element padded[lanes] = {};
  __builtin_memcpy(padded, source, count * sizeof(Element));
  return load(padded);
}

template <typename Element>
static inline void storeFirst(Element *target, Floats value, int64_t count) {
  if (count >= lanes) [[likely]]
    return store(target, value);
  Element padded[lanes];
  store(padded, value);
  __builtin_memcpy(target, padded, count * sizeof(Element));
}

} // namespace lfc::runtime::host
