// A staged suite is suite.json, and a folder for each check as `lfc train --stage` writes it.

#pragma once

#include "runtime/device/gpu/base/Binding.h"
#include "tools/lib/conformance/Trial.h"

namespace lfc::conformance {

struct StagedCheck {
  /// Its folder's too.
  std::string name;
  std::string covers;
  /// `unsupported` or `failed` where staging has settled it, with the reason in `detail`.
  std::string status, detail;
  /// Why a generated kernel does what the check meant for a library; empty if none does.
  std::string fallback;
  /// Whether it calls a library or a collective, which emulation leaves to the CPU's routines.
  bool callsLibraries = false;
  int ranks = 1;
  Procedure procedure = Procedure::Train;
  Expectations expected;
};

struct Manifest {
  /// With no `emulated:` before it.
  std::string target;
  bool isEmulated = false;
  /// Nothing is expected then, and nothing runs.
  bool isOnlyCompiled = false;
  runtime::gpu::Binding::Settings description;
  std::vector<StagedCheck> checks;

  /// Throws InputError.
  static Manifest read(const std::filesystem::path &folder);
  void write(const std::filesystem::path &folder) const;
};

} // namespace lfc::conformance
