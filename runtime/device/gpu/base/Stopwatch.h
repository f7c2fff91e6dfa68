#pragma once

#include "runtime/device/gpu/base/Gpu.h"

namespace lfc::runtime::gpu {

/// Times work on the GPU's stream by the GPU's own clock, without holding it up.
class Stopwatch {
public:
  explicit Stopwatch(const Gpu &gpu) : gpu(gpu) { mark(); }

  /// Notes when the work so far is done, and returns the mark's number. The start is number 0.
  size_t mark();
  /// Waits for the later mark.
  double seconds(size_t earlier, size_t later) const;

private:
  const Gpu &gpu;
  std::vector<Owned<Event>> marks;
};

/// The least of a few runs, after one that loads code and warms caches.
double secondsFor(const Gpu &gpu, const Enqueue &work);

} // namespace lfc::runtime::gpu
