// The small kernels that run around cuDNN's attention. They derive what it reads from spans and
// origins, on the device, so the host reads nothing and a graph can replay them.
//
// Each is its own argument. All threads run one phase before any runs the next, so a kernel with
// several phases is one block. Spans and origins are data: whatever they hold, what comes of them
// stays inside the tensors.

#pragma once

#include "runtime/device/gpu/base/OnDevice.h"

#include <cmath>
#include <cstdint>

namespace lfc::runtime::gpu {

constexpr int cudnnKernelThreads = 256;

/// A thread's place among all of a launch's.
struct Share {
  int phase;
  int64_t thread, threads;
};

/// Eight bf16, which move as one.
struct alignas(16) Octet {
  uint16_t elements[8];
};

/// A bf16 [batch, length, heads, size], with strides in elements.
struct HeadVectors {
  uint16_t *data;
  int64_t length, heads, size, batchStride, tokenStride, headStride;

  LFC_ON_DEVICE int64_t octetsPerToken() const { return heads * size / 8; }
  /// `index` counts in row-major order.
  LFC_ON_DEVICE Octet &octet(int64_t index) const {
    int64_t vector = index * 8 / size, token = vector / heads;
    return *reinterpret_cast<Octet *>(data + token / length * batchStride +
                                      token % length * tokenStride + vector % heads * headStride +
                                      index * 8 % size);
  }
};

/// Gives each sample a slot, in order. The other slots have neither queries nor keys, and start at
/// the tensors' ends: a slot with queries alone would give NaN. The samples cover all tokens, as
/// they must, since cuDNN writes no others.
struct ListSamples {
  static constexpr const char *name = "listSamples";
  static constexpr int phases = 3, mostTensors = 9;

  struct Tensor {
    int64_t batchStride, tokenStride;
    int64_t *starts; ///< [slots + 1]
  };

  const int32_t *spans;
  int64_t spanWords, batch, length, slots, longest;
  int32_t *counts;      ///< [threads]: the samples that begin in each thread's run of tokens
  int32_t *firstTokens; ///< [slots + 1]
  int32_t *lengths;     ///< [slots]
  int tensorCount;
  Tensor tensors[mostTensors];

  LFC_ON_DEVICE void run(Share share) const {
    if (share.phase == 2) {
      for (int64_t slot = share.thread; slot <= slots; slot += share.threads)
        describe(slot);
      return;
    }
    int64_t tokens = batch * length, slot = 0, total = 0;
    for (int64_t other = 0; share.phase == 1 && other < share.threads; ++other) {
      slot += other < share.thread ? counts[other] : 0;
      total += counts[other];
    }
    int64_t token = tokens * share.thread / share.threads;
    int64_t end = tokens * (share.thread + 1) / share.threads;
    for (int64_t place = token % length; token < end; ++token) {
      if (place == 0 || spans[spanWords * token] >= place) {
        if (share.phase == 1 && slot <= slots)
          firstTokens[slot] = static_cast<int32_t>(token);
        ++slot;
      }
      place = place + 1 == length ? 0 : place + 1;
    }
    if (share.phase == 0)
      counts[share.thread] = static_cast<int32_t>(slot);
    else
      for (int64_t unused = total + share.thread; unused <= slots; unused += share.threads)
        firstTokens[unused] = static_cast<int32_t>(tokens);
  }

  LFC_ON_DEVICE void describe(int64_t slot) const {
    int64_t first = firstTokens[slot], row = first / length - (first == batch * length);
    for (int index = 0; index < tensorCount; ++index)
      tensors[index].starts[slot] =
          row * tensors[index].batchStride + (first - row * length) * tensors[index].tokenStride;
    if (slot < slots) {
      int64_t count = firstTokens[slot + 1] - first;
      lengths[slot] = static_cast<int32_t>(count < longest ? count : longest);
    }
  }
};

/// Writes a bias that hides all other samples' keys from a query.
struct MaskSamples {
  static constexpr const char *name = "maskSamples";
  static constexpr int phases = 1;
  /// -65536 in bf16. Its exponential is 0. Minus infinity would give NaN wherever a running softmax
  /// begins with a tile that is all hidden.
  static constexpr uint16_t hidden = 0xC780;

  const int32_t *spans;
  int64_t spanWords, queries, octetsPerQuery;
  Octet *bias;

  LFC_ON_DEVICE void run(Share share) const {
    for (int64_t index = share.thread; index < queries * octetsPerQuery; index += share.threads) {
      int64_t query = index / octetsPerQuery, key = 8 * (index - query * octetsPerQuery);
      int64_t begin = spans[spanWords * query], end = spans[spanWords * query + 1];
      Octet octet;
      for (int at = 0; at < 8; ++at)
        octet.elements[at] = key + at >= begin && key + at < end ? 0 : hidden;
      bias[index] = octet;
    }
  }
};

/// Finds how much of a KV cache each sequence's queries see: they are the last of those keys.
/// Queries beyond the cache's end are padding, which cuDNN need not write, so they get zeros here.
struct MeasureCache {
  static constexpr const char *name = "measureCache";
  static constexpr int phases = 1;

  const int32_t *origins; ///< [batch, 4]
  int64_t batch, capacity;
  int32_t *queryLengths, *keyLengths;
  HeadVectors out;

  LFC_ON_DEVICE void run(Share share) const {
    for (int64_t row = share.thread; row < batch; row += share.threads) {
      queryLengths[row] = static_cast<int32_t>(queriesOf(row));
      keyLengths[row] = static_cast<int32_t>(firstOf(row) + queriesOf(row));
    }
    // A lone query always lies in the cache.
    for (int64_t row = 0; out.length > 1 && row < batch; ++row)
      for (int64_t index =
               (row * out.length + queriesOf(row)) * out.octetsPerToken() + share.thread;
           index < (row + 1) * out.length * out.octetsPerToken(); index += share.threads)
        out.octet(index) = {};
  }

  LFC_ON_DEVICE int64_t firstOf(int64_t row) const {
    int64_t first = int64_t{origins[4 * row + 2]} - origins[4 * row + 3];
    return first < 0 ? 0 : first < capacity ? first : capacity - 1;
  }
  LFC_ON_DEVICE int64_t queriesOf(int64_t row) const {
    int64_t room = capacity - firstOf(row);
    return room < out.length ? room : out.length;
  }
};

/// ALiBi's slopes for the heads that this rank has, as `Attention` in Artifact.fbs defines them.
struct FindSlopes {
  static constexpr const char *name = "findSlopes";
  static constexpr int phases = 1;

  const int32_t *origin; ///< null if it has them all
  int64_t heads;
  int64_t power; ///< the greatest power of two that is no more than the whole's heads
  float *slopes;

  LFC_ON_DEVICE void run(Share share) const {
    for (int64_t own = share.thread; own < heads; own += share.threads) {
      int64_t head = own + (origin ? origin[1] : 0);
      int64_t halves = head < power ? 2 * head + 2 : 2 * (head - power) + 1;
      slopes[own] = exp2f(-4 * static_cast<float>(halves) / static_cast<float>(power));
    }
  }
};

struct CopyVectors {
  static constexpr const char *name = "copyVectors";
  static constexpr int phases = 1;

  HeadVectors source, target;
  int64_t octets;

  LFC_ON_DEVICE void run(Share share) const {
    for (int64_t index = share.thread; index < octets; index += share.threads)
      target.octet(index) = source.octet(index);
  }
};

} // namespace lfc::runtime::gpu
