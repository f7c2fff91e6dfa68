#include "runtime/device/host/vector/Pairs.h"

#include <immintrin.h>

namespace lfc::runtime::host {

/// vdpbf16ps
[[gnu::always_inline]] static inline Floats addPairs(Floats sums, float a, Floats b) {
  Words repeated = Words{} + __builtin_bit_cast(uint32_t, a);
  return _mm512_dpbf16_ps(sums, __builtin_bit_cast(__m512bh, b),
                          __builtin_bit_cast(__m512bh, repeated));
}

constinit const PairRoutines avx512Pairs = pairRoutinesWith<addPairs>();

} // namespace lfc::runtime::host
