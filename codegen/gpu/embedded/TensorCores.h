// Runs the `simt` ops on the host. It follows Shim.h and Prelude.h, and `emulation::fragments`.
//
// An MMA instruction is run by the layouts of the target's description. cp.async fills its target
// with NaNs at once, and with the data only when it is waited for. wgmma and TMA are done at once:
// their waits are checked on the real PTX, by the tests' interpreter.

#pragma once

namespace lfc::emulation {

/// An FP8 instruction runs as two of bf16's shape: on the first of each pair, and on the second.
struct Pass {
  float operator()(Bf16 unit) const {
    return isFp8 ? extend(E4m3(U32(unit) >> 8 * number)) : extend(unit);
  }
  void unpack(U32 word, float &low, float &high) const {
    low = (*this)(Bf16(word));
    high = (*this)(Bf16(word >> 16));
  }
  bool exists() const { return number <= int(isFp8); }

  bool isFp8;
  int number = 0;
};

/// One row of c += a x b, where b is [depth, columns].
inline void addRow(float *__restrict__ c, const float *a, const float *__restrict__ b, int depth,
                   int columns) {
  using Eight [[gnu::vector_size(32), gnu::aligned(4)]] = float;
  for (int column = 0; column < columns; column += 8) {
    Eight sums = *reinterpret_cast<Eight *>(c + column);
    for (int k = 0; k < depth; ++k)
      sums += a[k] * *reinterpret_cast<const Eight *>(b + k * columns + column);
    *reinterpret_cast<Eight *>(c + column) = sums;
  }
}

struct MmaOperands {
  float *sums;
  const U32 *a, *b;
  Pass pass;
};

[[gnu::noinline]] static void emulateMma(float *sums, const U32 *aWords, const U32 *bWords,
                                         Pass pass) {
  MmaOperands own{sums, aWords, bWords, pass};
  together(__LINE__, own, [](const Fiber *warp) {
    using namespace fragments;
    constexpr int lanes = LFC_WARP_WIDTH;
    float a[m * k], b[k * n], c[m * n];
    auto gather = [pass = warp->operandsAs<MmaOperands>().pass](float *matrix, const short *places,
                                                                const U32 *words, int count) {
      for (int word = 0; word < count / 2; ++word)
        pass.unpack(words[word], matrix[places[2 * word]], matrix[places[2 * word + 1]]);
    };
    for (int lane = 0; lane < lanes; ++lane) {
      const auto &operands = warp[lane].operandsAs<MmaOperands>();
      gather(a, aPlaces + lane * (m * k / lanes), operands.a, m * k / lanes);
      gather(b, bPlaces + lane * (k * n / lanes), operands.b, k * n / lanes);
      for (int sum = 0; sum < m * n / lanes; ++sum)
        c[cPlaces[lane * (m * n / lanes) + sum]] = operands.sums[sum];
    }
    for (int row = 0; row < m; ++row)
      addRow(c + row * n, a + row * k, b, k, n);
    for (int lane = 0; lane < lanes; ++lane)
      for (int sum = 0; sum < m * n / lanes; ++sum)
        warp[lane].operandsAs<MmaOperands>().sums[sum] = c[cPlaces[lane * (m * n / lanes) + sum]];
  });
}

} // namespace lfc::emulation

namespace lfc {

template <int Sums, int A, int B>
LFC_INLINE void mma(float (&sums)[Sums], const U32 (&a)[A], const U32 (&b)[B], bool isFp8 = false) {
  for (emulation::Pass pass{isFp8}; pass.exists(); ++pass.number)
    emulation::emulateMma(sums, a, b, pass);
}

//===-- ldmatrix and cp.async --===//

[[gnu::noinline]] static void ldmatrix(U32 *words, int count, Array<Bf16> array, U64 index,
                                       bool transposed, int line) {
  struct Operands {
    U32 *words;
    const Bf16 *row;
    int count;
    bool transposed;
  } own{words, nullptr, count, transposed};
  if (threadIdx.x % 32 < 8U * count)
    own.row = vectorAt<8, 16>(array, index).lane;
  emulation::together(line, own, [](const emulation::Fiber *warp) {
    for (int lane = 0; lane < 32; ++lane) {
      const auto &operands = warp[lane].operandsAs<Operands>();
      for (int word = 0; word < operands.count; ++word) {
        auto element = [&](int row, int column) {
          return operands.transposed ? warp[8 * word + column].operandsAs<Operands>().row[row]
                                     : warp[8 * word + row].operandsAs<Operands>().row[column];
        };
        operands.words[word] =
            pack(element(lane / 4, lane % 4 * 2), element(lane / 4, lane % 4 * 2 + 1));
      }
    }
  });
}

/// One thread's copies in flight.
class AsyncCopies {
public:
  template <class T>
  [[gnu::noinline]] void start(Array<T> source, U64 from, Array<T> target, U64 to, bool valid) {
    constexpr int lanes = 16 / sizeof(T);
    if (end - begin == capacity)
      emulation::fail("more than %u copies are in flight", capacity);
    Copy &copy = queue[end++ % capacity];
    copy = {&vectorAt<lanes, 16>(target, to), valid ? &vectorAt<lanes, 16>(source, from) : nullptr,
            groups};
    __builtin_memset(copy.target, 0xFF, 16);
  }

  void commit() { ++groups; }

  [[gnu::noinline]] void wait(U32 pending) {
    for (; begin < end && queue[begin % capacity].group + pending < groups; ++begin)
      if (const Copy &copy = queue[begin % capacity]; copy.source)
        __builtin_memcpy(copy.target, copy.source, 16);
      else
        __builtin_memset(copy.target, 0, 16);
  }

private:
  struct Copy {
    void *target;
    const void *source;
    U32 group;
  };
  static constexpr U32 capacity = 512;
  Copy queue[capacity];
  U32 begin = 0, end = 0, groups = 0;
};

//===-- wgmma and TMA --===//

/// The element that lies at `index` but for the swizzle, which goes by its address.
inline Bf16 &swizzledAt(Array<Bf16> array, U64 index, int panelColumns) {
  auto address = reinterpret_cast<U64>(array.first + index);
  address ^= (address >> 7 & (panelColumns / 8 - 1)) << 4;
  return at(array, reinterpret_cast<Bf16 *>(address) - array.first);
}

constexpr int mostWgmmaSteps = 32;

struct WgmmaWords {
  U32 words[4 * mostWgmmaSteps];
};

struct WgmmaOperand {
  Array<Bf16> array;
  U64 start;
  int panelColumns, panelSize, isTransposed;
  int steps[mostWgmmaSteps];

  Bf16 operator()(int step, int row, int k) const {
    int within = isTransposed
                     ? row / panelColumns * panelSize + k * panelColumns + row % panelColumns
                     : row * panelColumns + k;
    return swizzledAt(array, start + steps[step] + within, panelColumns);
  }
};

/// A warp does its own 16 of the warpgroup's 64 rows.
[[gnu::noinline]] static void wgmma(float *sums, int count, int steps, const WgmmaWords &aWords,
                                    const WgmmaOperand &aTile, const WgmmaOperand &bTile,
                                    bool isFp8, int line) {
  struct Operands {
    float *sums;
    int count, steps, firstRow;
    const U32 *words;
    const WgmmaOperand &a, &b;
    bool isFp8;
  } own{sums, count, steps, int(threadIdx.x / 32 % 4 * 16), aWords.words, aTile, bTile, isFp8};
  emulation::together(line, own, [](const emulation::Fiber *warp) {
    const auto &all = warp->operandsAs<Operands>();
    int columns = 2 * all.count;
    float a[16 * 16], b[16 * 256], c[16 * 256];
    auto forEachSum = [&](auto use) {
      for (int lane = 0; lane < 32; ++lane)
        for (int sum = 0; sum < all.count; ++sum)
          use(warp[lane].operandsAs<Operands>().sums[sum],
              c[(lane / 4 + sum / 2 % 2 * 8) * columns + sum / 4 * 8 + lane % 4 * 2 + sum % 2]);
    };
    forEachSum([](float &sum, float &element) { element = sum; });
    for (emulation::Pass pass{all.isFp8}; pass.exists(); ++pass.number)
      for (int step = 0; step < all.steps; ++step) {
        if (const short *places = emulation::fragments::aPlaces; all.a.array.first)
          for (int element = 0; element < 16 * 16; ++element)
            a[element] = pass(all.a(step, all.firstRow + element / 16, element % 16));
        else
          for (int word = 0; word < 32 * 4; ++word, places += 2)
            pass.unpack(warp[word / 4].operandsAs<Operands>().words[4 * step + word % 4],
                        a[places[0]], a[places[1]]);
        for (int k = 0; k < 16; ++k)
          for (int column = 0; column < columns; ++column)
            b[k * columns + column] = pass(all.b(step, column, k));
        for (int row = 0; row < 16; ++row)
          emulation::addRow(c + row * columns, a + row * 16, b, 16, columns);
      }
    forEachSum([](float &sum, float &element) { sum = element; });
  });
}

struct Mbarrier {
  I32 awaitedBytes;
  U32 phase;
};

inline Mbarrier &mbarrierAt(Array<U64> barriers, U64 index) {
  return reinterpret_cast<Mbarrier &>(at(barriers, index));
}

inline void mbarrierInit(Array<U64> barriers, U64 index, bool condition) {
  if (condition)
    mbarrierAt(barriers, index) = {};
}

inline void mbarrierExpect(Array<U64> barriers, U64 index, bool condition, int bytes) {
  if (condition)
    mbarrierAt(barriers, index).awaitedBytes += bytes;
}

/// A block's barrier lies between a copy and its wait, so a phase that has not ended never will.
[[gnu::noinline]] static void mbarrierWait(Array<U64> barriers, U64 index, U32 parity) {
  if (mbarrierAt(barriers, index).phase % 2 == parity)
    emulation::fail("it would wait for ever at mbarrier %llu", index);
}

struct TmaBox {
  int rank;
  U32 coordinates[5];
  I64 sizes[5], strides[5], box[5];
};

[[gnu::noinline]] static void tmaLoad(Array<Bf16> source, Array<Bf16> target, U64 start,
                                      Array<U64> barriers, U64 index, bool condition,
                                      const TmaBox &box) {
  if (!condition)
    return;
  I64 elements = 1, columns = box.box[box.rank - 1];
  for (int axis = 0; axis < box.rank; ++axis)
    elements *= box.box[axis];
  if (reinterpret_cast<U64>(source.first) % 16 || reinterpret_cast<U64>(target.first + start) % 128)
    emulation::fail("a TMA copy's tensor or target is misaligned");
  for (I64 element = 0; element < elements; ++element) {
    I64 rest = element, from = 0;
    bool isInside = true;
    for (int axis = box.rank; axis-- > 0; rest /= box.box[axis]) {
      I64 coordinate = box.coordinates[axis] + rest % box.box[axis];
      isInside &= coordinate < box.sizes[axis];
      from += coordinate * box.strides[axis];
    }
    swizzledAt(target, start + element, columns) = isInside ? at(source, from) : Bf16();
  }
  Mbarrier &barrier = mbarrierAt(barriers, index);
  barrier.awaitedBytes -= 2 * elements;
  barrier.phase += barrier.awaitedBytes == 0;
}

} // namespace lfc
