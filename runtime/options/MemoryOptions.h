// How a plan trades time for memory.

#pragma once

#include <string>
#include <vector>

namespace lfc {

/// A recipe's `offload`.
struct Offloading {
  bool optimizer = false, activations = false;
};

/// Modes are `none`, `selective` or `full`.
struct Recomputation {
  std::string mode = "none";
  /// The first layers' own modes.
  std::vector<std::string> layers;

  bool operator==(const Recomputation &) const = default;
};

} // namespace lfc
