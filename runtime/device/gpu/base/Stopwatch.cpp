#include "runtime/device/gpu/base/Stopwatch.h"

#include <algorithm>
#include <cmath>

namespace lfc::runtime::gpu {

size_t Stopwatch::mark() {
  gpu.record(marks.emplace_back(gpu.makeEvent(/*keepsTime=*/true)).get(), gpu.stream());
  return marks.size() - 1;
}

double Stopwatch::seconds(size_t earlier, size_t later) const {
  gpu.await(marks[later].get());
  float milliseconds = 0;
  gpu.driver.check(gpu.driver.elapsedTime(&milliseconds, marks[earlier].get(), marks[later].get()),
                   "read its clock");
  return milliseconds * 1e-3;
}

double secondsFor(const Gpu &gpu, const Enqueue &work) {
  constexpr size_t runs = 3;
  work();
  Stopwatch watch(gpu);
  for (size_t run = 0; run < runs; ++run) {
    work();
    watch.mark();
  }
  double least = INFINITY;
  for (size_t run = 0; run < runs; ++run)
    least = std::min(least, watch.seconds(run, run + 1));
  return least;
}

} // namespace lfc::runtime::gpu
