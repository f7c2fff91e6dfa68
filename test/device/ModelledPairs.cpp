// The routines for AVX512-BF16, with its tiles and vectors, around a model of its one instruction.

#define LFC_MODELS_AVX512

#include "runtime/device/host/vector/Pairs.h"

#include <bit>
#include <cmath>

namespace lfc::runtime::host {

static float flushed(float value) {
  return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.F, value) : value;
}

/// vdpbf16ps as Intel's manual defines it: two FMAs, that of the upper halves first. Each takes
/// subnormal operands for zero, rounds to nearest even, and flushes a subnormal result.
[[gnu::noinline]] static Floats addModelledPairs(Floats sums, float a, Floats b) {
  for (int64_t lane = 0; lane < lanes; ++lane)
    for (int shift : {16, 0}) {
      auto half = [&](float pair) {
        return flushed(std::bit_cast<float>(std::bit_cast<uint32_t>(pair) >> shift << 16));
      };
      sums[lane] = flushed(std::fma(half(a), half(b[lane]), flushed(sums[lane])));
    }
  return sums;
}

extern const PairRoutines modelledPairs = pairRoutinesWith<addModelledPairs>();

} // namespace lfc::runtime::host
