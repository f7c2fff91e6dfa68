// What a program does with a model.

#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace lfc::models {

/// In the order of the artifact's `Objective`.
enum class Task { Pretrain, Sft, Dpo, Reward, Generate, Grpo, Distill };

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

/// A recipe's `grpo`, as far as it shapes the loss.
struct Policy {
  std::string loss = "dapo";    ///< or grpo, dr_grpo, cispo
  bool weighsSequences = false; ///< whether a completion has one importance ratio, as in GSPO
  double beta = 0;
};

struct Distillation {
  double beta = 0;
  bool onPolicy = false;
};

/// As the artifact's table of this name.
struct Rollouts {
  int64_t generations = 1, maxTokens = 0, iterations = 1;
};

struct Objective {
  Task task = Task::Pretrain;
  bool packed = false;
  Preference preference;
  Policy policy;
  Distillation distillation;
  Rollouts rollouts;
  /// In generating: whether sequences are often wound back, so that a layer with a window should
  /// cache all tokens all the same.
  bool rewinds = false;
  /// The patches of images that a sequence has room for; empty for `auto`.
  std::optional<int64_t> patchBudget;
  static constexpr int64_t mostPatches = 1 << 24; ///< `max`

  int sideCount() const { return task == Task::Dpo || task == Task::Reward ? 2 : 1; }
  /// Whether it trains on completions that it draws itself.
  bool samples() const {
    return task == Task::Grpo || (task == Task::Distill && distillation.onPolicy);
  }
  /// The task whose kind of data it reads.
  Task dataTask() const {
    return samples() ? Task::Grpo : task == Task::Distill ? Task::Sft : task;
  }
};

} // namespace lfc::models
