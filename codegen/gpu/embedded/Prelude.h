// What printed kernels need beyond CUDA's C++: bf16, FP8, vectors, and sized arrays. It includes
// nothing. LFC_WARP_WIDTH is defined before it, and then either all of Shim.h, or what a
// target's description spells its own way.

#pragma once

#ifndef LFC_EMULATED
#define LFC_KERNEL(threads) extern "C" __global__ __launch_bounds__(threads) void
#define LFC_INLINE static __device__ __forceinline__
#define LFC_SHARED(Type, name) __shared__ Type name
#define LFC_CHECK_ACCESS(first, size, index, lanes, alignment)
#endif
#ifndef LFC_SHUFFLE_XOR
#define LFC_SHUFFLE_XOR(value, mask)                                                               \
  __shfl_xor_sync(~0ULL >> (LFC_WARP_WIDTH < 64 ? 64 - LFC_WARP_WIDTH : 0), value, mask,           \
                  LFC_WARP_WIDTH)
#endif

namespace lfc {

// Integers are unsigned, so that they wrap around; a signed operation casts its operands.
using U32 = unsigned;
using U64 = unsigned long long;
using I32 = int;
using I64 = long long;
enum class Bf16 : unsigned short {};
enum class E4m3 : unsigned char {};

LFC_INLINE float extend(Bf16 value) { return __uint_as_float(U32(value) << 16); }

LFC_INLINE float extend(E4m3 value) {
  U32 code = U32(value) & 0x7F;
  float size = code < 8 ? float(code) * 0x1p-9F : __uint_as_float((code + (120 << 3)) << 20);
  return __uint_as_float(code == 0x7F ? 0x7FC00000 : __float_as_uint(size) | U32(value) >> 7 << 31);
}

/// To nearest, ties to even.
LFC_INLINE Bf16 roundToBf16(float value) {
#ifdef LFC_ROUND_TO_BF16
  LFC_BF16 rounded = LFC_ROUND_TO_BF16(value);
  Bf16 same;
  __builtin_memcpy(&same, &rounded, sizeof same);
  return same;
#else
  U32 bits = __float_as_uint(value);
  return Bf16(value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
#endif
}

/// To nearest, ties to even, and no further than 448. Below 2^-6 the steps are 2^-9, which is the
/// step of an f32 near 2^14.
LFC_INLINE E4m3 roundToE4m3(float value) {
  float size = fminf(fabsf(value), 448.F);
  U32 bits = __float_as_uint(size);
  U32 code = size < 0.015625F ? __float_as_uint(size + 16384.F) & 15
                              : ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);
  return E4m3(value != value ? 0x7F : __float_as_uint(value) >> 31 << 7 | code);
}

// Unlike fmaxf and fminf, these pass a NaN on, and put -0 below +0.
LFC_INLINE float maximum(float a, float b) {
  return a > b || a != a || (a == b && __float_as_uint(a) == 0) ? a : b;
}
LFC_INLINE float minimum(float a, float b) {
  return a < b || a != a || (a == b && __float_as_uint(b) == 0) ? a : b;
}

LFC_INLINE U32 pack(Bf16 low, Bf16 high) { return U32(low) | U32(high) << 16; }

#ifdef LFC_MMA
template <int Sums, int A, int B>
LFC_INLINE void mma(float (&sums)[Sums], const U32 (&aWords)[A], const U32 (&bWords)[B]) {
  int a[A], b[B], c[Sums], d[Sums];
  __builtin_memcpy(a, aWords, sizeof a);
  __builtin_memcpy(b, bWords, sizeof b);
  __builtin_memcpy(c, sums, sizeof c);
  LFC_MMA(d, a, b, c);
  __builtin_memcpy(sums, d, sizeof d);
}
#endif

template <class T>
struct Array {
  T *first;
  U64 size;
};

/// Lanes as they lie in memory. The alignment is what allows one wide access.
template <class T, int Lanes, int Alignment>
struct alignas(Alignment) Vector {
  T lane[Lanes];
};

template <class T>
LFC_INLINE T &at(Array<T> array, U64 index) {
  LFC_CHECK_ACCESS(array.first, array.size, index, 1, sizeof(T));
  return array.first[index];
}

template <int Lanes, int Alignment, class T>
LFC_INLINE Vector<T, Lanes, Alignment> &vectorAt(Array<T> array, U64 index) {
  static_assert(sizeof(Vector<T, Lanes, Alignment>) == Lanes * sizeof(T), "no padding");
  LFC_CHECK_ACCESS(array.first, array.size, index, Lanes, Alignment);
  return *reinterpret_cast<Vector<T, Lanes, Alignment> *>(array.first + index);
}

} // namespace lfc
