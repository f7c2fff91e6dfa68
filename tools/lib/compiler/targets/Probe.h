// Which targets this machine has.

#pragma once

#include "codegen/targets/Target.h"
#include "runtime/device/gpu/base/GpuInfo.h"

namespace lfc::targets {

runtime::gpu::Binding bindingOf(const codegen::Target &target);

/// What one vendor's driver shows.
struct Probe {
  std::string vendor;
  std::optional<runtime::gpu::GpuInfo> gpu;
  /// The shipped target that suits the GPU; empty if none does.
  std::string target;
  /// Why there is no GPU or no target.
  std::string obstacle;
  /// Whether the machine just lacks this vendor's driver or GPUs.
  bool isAbsent = false;
};

/// For each shipped driver.
std::vector<Probe> probeMachine();

/// The first that has a target. Without a word, a broken driver or an unknown GPU would send a run
/// to the CPU, so it warns of those.
std::optional<Probe> detectGpu();

} // namespace lfc::targets
