#pragma once

#include "runtime/device/gpu/base/Driver.h"

namespace lfc::runtime::gpu {

/// One of the GPUs that a vendor's driver shows this process.
struct GpuInfo {
  /// Each throws `Absent` if there is no driver or no GPU, and InputError if they do not work.
  static GpuInfo first(const Binding &binding);
  /// The one at this process's place among its host's ranks. It must run the target's code.
  static GpuInfo ofThisRank(const Binding &binding);

  /// Throws InputError if so many ranks would have to share GPUs, and LFC_SHARE_GPUS does not let
  /// them.
  void checkRoomFor(int ranks) const;
  /// Throws InputError unless the target's code runs here.
  void checkVersion() const;

  const Binding &binding() const { return driver->library.binding; }
  /// What is left for an arena. Unlike the free memory, it stays the same from moment to moment.
  uint64_t usableBytes() const;

  std::shared_ptr<const Driver> driver;
  /// The GPUs that are visible, this one included.
  int count = 0;
  int device = 0;
  std::string name;
  std::string version; ///< `9.0`
  int multiprocessors = 0;
  size_t totalBytes = 0;
};

} // namespace lfc::runtime::gpu
