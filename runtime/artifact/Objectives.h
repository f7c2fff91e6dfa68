// What follows from an artifact's `Objective`.

#pragma once

#include "runtime/artifact/Artifact_generated.h"

#include <array>
#include <numeric>

namespace lfc::schema {

inline bool takesPairs(Objective objective) {
  return objective == Objective::Dpo || objective == Objective::Reward;
}

inline uint64_t sideCount(Objective objective) { return takesPairs(objective) ? 2 : 1; }

/// As a recipe's `task` has it.
inline const char *taskName(Objective objective) {
  constexpr std::array names = {"pretrain", "sft", "dpo", "reward", "generate"};
  return names.at(static_cast<size_t>(objective));
}

inline const Output *findOutput(const Artifact &artifact, std::string_view name) {
  for (const Output *output : *artifact.outputs())
    if (output->name()->string_view() == name)
      return output;
  return nullptr;
}

/// Of a verified input or output.
template <typename Tensor>
uint64_t elementsOf(const Tensor &tensor) {
  return std::accumulate(tensor.shape()->begin(), tensor.shape()->end(), uint64_t{1},
                         std::multiplies());
}

} // namespace lfc::schema
