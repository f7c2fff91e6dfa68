// Runs a staged suite. It needs no compiler.

#pragma once

#include "runtime/device/gpu/base/GpuInfo.h"

#include <filesystem>

namespace lfc::conformance {

struct RunOptions {
  std::string report = "conformance.json";
  /// The checks' names; empty for all.
  std::vector<std::string> only;
};

/// A description's keys that begin so go on with a check's name.
inline constexpr std::string_view failuresSection = "known_failures.";

/// Throws InputError unless `name`, which `place` gives, is among `names`.
void requireCheck(std::string_view name, std::string_view place,
                  const std::vector<std::string> &names);

/// The first GPU, which must run the target's code. Throws InputError, which ends with `wayOut` if
/// there is none.
runtime::gpu::GpuInfo findGpu(const runtime::gpu::Binding &binding, std::string_view wayOut);

/// Prints a line for each check, and writes the report. Returns whether nothing failed but what the
/// description lists. Throws InputError if none can run.
bool runSuite(const std::filesystem::path &lfcRun, const std::filesystem::path &folder,
              const RunOptions &options);

} // namespace lfc::conformance
