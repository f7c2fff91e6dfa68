#pragma once

#include "runtime/device/host/Arena.h"
#include "runtime/device/host/ThreadPool.h"
#include "runtime/device/host/vector/VectorRoutines.h"

namespace lfc::runtime::host {

constexpr int64_t divideUp(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t roundUp(int64_t value, int64_t unit) { return divideUp(value, unit) * unit; }

/// What commands run on: the threads, and scratch memory for each.
class Workers {
public:
  Workers(int threads, int64_t scratchFloats)
      : pool(threads), scratchStride(roundUp(scratchFloats, pageFloats)),
        memory(threads * scratchStride * sizeof(float)) {}

  int size() const { return pool.size(); }
  uint64_t scratchBytes() const { return memory.size(); }

  /// Calls `body(item, scratch)` for each item of [0, count).
  template <typename Body>
  void forEach(int64_t count, const Body &body) {
    pool.forEach(count, [&](int64_t item, int thread) {
      body(item, reinterpret_cast<float *>(memory.data()) + thread * scratchStride);
    });
  }

private:
  static constexpr int64_t pageFloats = 1024;

  ThreadPool pool;
  int64_t scratchStride;
  Arena memory;
};

} // namespace lfc::runtime::host
