#pragma once

#include "tools/lib/conformance/Inputs.h"
#include "tools/lib/conformance/Trial.h"

#include <span>
#include <string>
#include <vector>

namespace lfc::conformance {

/// For the error in each result, as a share of its norm.
struct Tolerance {
  double most;
  /// Unless this is 0, a result may be off by only that many times its distance from the same run
  /// in f32, both on the CPU.
  double timesRounding = 0;
};

/// A few steps of a tiny model, on the target and on the CPU. Each adds one kind of work to those
/// before it, so the first that fails names the fault.
struct Check {
  const char *name, *covers;
  /// Which of `products`, `experts` and `attention` go to the target's library. The rest are
  /// generated.
  std::vector<std::string> libraries;
  /// A key that the description must have.
  const char *needs;
  /// The members of config.json that differ from a small Llama's.
  const char *config;
  /// As on a command line.
  std::vector<std::string> settings;
  Tolerance tolerance;
  /// Settings that share the work among devices. The CPU keeps to one.
  std::vector<std::string> layout;
  Data data = Data::Random;
  Procedure procedure = Procedure::Train;
};

std::span<const Check> allChecks();

std::string configOf(const Check &check);

/// What a check's settings are laid over. Its model is the folder that it lies in, and it lacks
/// `data`.
extern const char *const recipeText;

} // namespace lfc::conformance
