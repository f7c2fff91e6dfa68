// What follows from an artifact's `Objective`.

#pragma once

#include "runtime/artifact/Tables.h"

#include <array>
#include <numeric>

namespace lfc::schema {

inline bool takesPairs(Objective objective) {
  return objective == Objective::Dpo || objective == Objective::Reward;
}

inline uint64_t sideCount(Objective objective) { return takesPairs(objective) ? 2 : 1; }

/// The task whose kind of data it reads.
inline Objective dataObjective(const Artifact &artifact) {
  return artifact.rollouts()                          ? Objective::Grpo
         : artifact.objective() == Objective::Distill ? Objective::Sft
                                                      : artifact.objective();
}

/// As a recipe's `task` has it.
inline const char *taskName(Objective objective) {
  constexpr std::array names = {"pretrain", "sft", "dpo", "reward", "generate", "grpo", "distill"};
  return names.at(static_cast<size_t>(objective));
}

} // namespace lfc::schema
