// What a program does with a model.

#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace lfc::models {

/// In the order of the artifact's `Objective`.
enum class Task { Pretrain, Sft, Dpo, Reward, Generate };

/// A recipe's `dpo`.
struct Preference {
  double beta = 0.1;
  std::string loss = "sigmoid"; ///< or hinge, ipo, simpo
  double labelSmoothing = 0;
  double sftLoss = 0;
  double margin = 0; ///< SimPO's gamma, over beta
  bool dropout = false;

  bool hasReference() const { return loss != "simpo"; }
  bool averagesTokens() const { return loss == "ipo" || loss == "simpo"; }
};

struct Objective {
  Task task = Task::Pretrain;
  bool packed = false;
  Preference preference;
  /// The patches of images that a sequence has room for; empty for `auto`.
  std::optional<int64_t> patchBudget;
  static constexpr int64_t mostPatches = 1 << 24; ///< `max`

  int sideCount() const { return task == Task::Dpo || task == Task::Reward ? 2 : 1; }
};

} // namespace lfc::models
