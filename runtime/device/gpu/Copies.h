#pragma once

#include "runtime/device/gpu/base/Gpu.h"

#include <map>

namespace lfc::runtime::gpu {

/// Copies between the arena and host memory. Each direction has a stream, as it has its own engine
/// and its own lanes of the bus. It must outlive the commands that it prepares, and their graphs.
class Copies {
public:
  explicit Copies(const Gpu &gpu);

  /// `position` is the copy's in its task.
  Enqueue prepareStart(const schema::Copy &copy, uint32_t position);
  Enqueue prepareWait(uint32_t position) const;

private:
  const Gpu &gpu;
  Owned<Stream> toHost, fromHost;
  Owned<Event> ready;
  /// By position. A wait takes its event as it is when enqueued or captured, so tasks share them.
  std::map<uint32_t, Owned<Event>> done;
};

} // namespace lfc::runtime::gpu
