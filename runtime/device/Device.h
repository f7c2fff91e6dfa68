#pragma once

#include "runtime/artifact/Artifact_generated.h"
#include "runtime/ranks/Job.h"

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace lfc::runtime {

/// When one command of a task ran, or the start of a transfer or the wait for one.
struct Timing {
  schema::Invocation invocation;
  uint32_t command = 0;
  double start = 0, seconds = 0;
  /// Of the command's work, by its extent.
  double share = 1;
  /// Whether what ran was the command's replacement. The others that this covers have no timing.
  bool isReplaced = false;
};

/// One rank's program, loaded on its device: its zeroed arena, its code and its library plans.
/// Calls take effect in order, come from one thread at a time, and allocate nothing unless they
/// measure.
class Device {
public:
  virtual ~Device() = default;

  /// A thread other than the last one to use the device calls this first.
  virtual void bindThread() noexcept {}

  /// Copies to the arena or host memory. `bytes` may be reused as soon as this returns.
  virtual void upload(uint64_t offset, std::span<const std::byte> bytes) = 0;
  /// Waits for all earlier work, then copies from either.
  virtual void download(uint64_t offset, std::span<std::byte> bytes) = 0;
  /// Downloads some of the artifact's outputs. A device that works beside the host first calls
  /// `meanwhile`, which may give it more work: that is neither seen nor waited for.
  virtual void readOutputs(std::span<const uint64_t> offsets, std::span<float> values,
                           const std::function<void()> & /*meanwhile*/) {
    for (size_t index = 0; index < offsets.size(); ++index)
      download(offsets[index], std::as_writable_bytes(values.subspan(index, 1)));
  }
  /// Sets the size of each of the artifact's extents for the tasks that follow, and a bound on the
  /// samples in their spans. At first each extent is whole, and there is no bound.
  virtual void setExtents(std::span<const uint32_t> sizes, uint64_t segments) = 0;
  /// Does one step of an entry; the caller fills the input block. For a task that works on no
  /// ring, any micro-batch will do; else it must be one that the program's entries name with it.
  virtual void invoke(const schema::Invocation &invocation) = 0;

  /// Memory that is resident, and as quick to download to as any. The device must outlive it.
  virtual std::shared_ptr<std::byte> allocateHostMemory(uint64_t bytes) = 0;

  /// The arena and whatever else lfc allocated on the device.
  virtual uint64_t allocatedBytes() const = 0;
  /// What is left of the device's own memory, if it has any.
  virtual std::optional<uint64_t> freeBytes() const { return std::nullopt; }
  /// The FLOP/s that utilisation is a share of; 0 if unknown.
  virtual double peakFlops() const = 0;
  /// For people: "NVIDIA H100", "2 CPU threads".
  virtual std::string name() const = 0;

  /// Times all that `work` invokes, from its own start on.
  virtual std::vector<Timing> measure(const std::function<void()> &work) = 0;
  /// Runs the tasks that `work` invokes a command at a time, and calls `look` after each. Its
  /// command has the offsets of that micro-batch's slots, and the sizes of its extent.
  using Look = std::function<void(const schema::Invocation &, uint32_t, const schema::Command &)>;
  void watch(const std::function<void()> &work, const Look &look) {
    watcher = &look;
    work();
    watcher = nullptr;
  }
  /// The bytes a second that a large copy reads and writes; 0 if unknown.
  virtual double measureCopyRate() = 0;

protected:
  const Look *watcher = nullptr; ///< during `watch`
};

} // namespace lfc::runtime
