#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace lfc::runtime {

/// How far a run has come.
struct Position {
  uint64_t step = 0;
  /// The updates in the optimizer's state: skipped steps are not among them, and those of an
  /// earlier phase may be.
  uint64_t updates = 0;
  uint64_t sequence = 0;      ///< the next one of the data set
  uint64_t firstSequence = 0; ///< where this phase began
  uint64_t tokens = 0;        ///< targets counted in this phase
};

/// Values as text, by recipe key.
using Settings = std::map<std::string, std::string>;

/// All that a checkpoint knows beside its tensors.
struct RunState {
  Position position;
  std::string config;  ///< JSON
  Settings fixed;      ///< a resume with other values is refused
  Settings adjustable; ///< a resume with other values says so
  /// The completions that further iterations are due on, as lines of rollouts.jsonl.
  std::string rollouts;
};

} // namespace lfc::runtime
