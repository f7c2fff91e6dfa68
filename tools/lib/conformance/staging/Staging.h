// The half of the suite that needs the compiler.

#pragma once

#include "tools/lib/conformance/Suite.h"

#include <optional>

namespace lfc::conformance {

struct TargetOptions {
  std::string target;
  /// The folder to fill, in the place of running.
  std::optional<std::string> stage;
  bool compileOnly = false;
  RunOptions run;
};

/// `lfc targets --check`: compiles each check through this program, and records what the CPU gives
/// for it. Then, unless `stage` is set, it runs them as `runSuite` does. Returns whether nothing
/// failed.
bool checkTarget(const TargetOptions &options);

} // namespace lfc::conformance
