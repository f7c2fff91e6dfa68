#pragma once

namespace lfc::test {

/// What a mock GPU must know of a kernel in Kernels.cpp. It lies under the kernel's name and
/// `Traits`, unless it is the default.
struct KernelTraits {
  double seconds = 0;
  /// After its two arguments.
  int tensorMaps = 0;
  unsigned sharedBytes = 0;
  /// Whether it leaves the context unusable.
  bool faults = false;
};

} // namespace lfc::test
