// What `lfc inspect` finds out, in whichever form it then says it.

#pragma once

#include "tools/lib/planner/costs/Prediction.h"
#include "tools/lib/planner/costs/Traffic.h"

#include <nlohmann/json_fwd.hpp>

namespace lfc::inspect {

using schema::Operation;

/// The commands that one training step runs, over all its micro-batches and stages.
struct StepCommands {
  uint64_t runsOf(auto... operations) const {
    return ((runs.contains(operations) ? runs.at(operations) : 0) + ...);
  }

  std::map<Operation, uint64_t> runs;
  double flops = 0;         ///< recomputation and the optimizer's included
  uint64_t kernelBytes = 0; ///< that kernels read and write, but for matmuls and attention
  uint64_t copiedBytes = 0; ///< to host memory and back
  /// Where ranks exchange experts' tokens: the least room for them, as a multiple of an even load.
  std::optional<double> expertReserve;
};

/// Tensors that the same place in any layer has made.
struct Holding {
  std::string kind, madeBy;
  bool betweenTasks = false;
  uint64_t tensors = 0, bytes = 0;
};

struct RankFacts {
  const schema::Program &program;
  /// Those of one of its ranks.
  StepCommands commands;
  std::vector<costs::Traffic> traffic;
  /// Such as `the input's gradient of lm_head`; empty if the artifact does not say.
  std::string peakPlace;
  /// The largest first.
  std::vector<Holding> atPeak;
};

using LabelledValues = std::vector<std::pair<std::string, std::string>>;

struct Facts {
  /// The artifact must outlive them.
  Facts(const schema::Artifact &artifact, const costs::ClusterFile &file);

  const RankFacts &fullest() const { return ranks[fullestRank]; }
  /// The model, the target and the step; and the groups, kernels and fallbacks.
  LabelledValues setting() const;
  LabelledValues contents() const;
  /// The parts of the predicted step, by name.
  std::vector<std::pair<std::string, double>> spending() const;

  const schema::Artifact &artifact;
  std::string modelType;
  int devices = 1;
  uint64_t parameters = 0, hostBytes = 0, checkpointBytes = 0;
  StepCommands commands;
  /// For each pipeline rank.
  std::vector<RankFacts> ranks;
  size_t fullestRank = 0;
  double idleShare = 0;

  costs::Cluster cluster;
  costs::Prediction prediction;
  std::vector<std::string> assumptions;
  double tokensPerSecond = 0;
  /// Model FLOPs utilization: the model's FLOPs as a share of the GPUs' peak, where that is known.
  std::optional<double> mfu;
};

/// One line: parameters, precision, recompute and memory.
std::string summarize(const schema::Artifact &artifact);

/// Parameter groups, Muon's slices and their owners.
LabelledValues groupRows(const schema::Artifact &artifact);
nlohmann::ordered_json groupsAsJson(const schema::Artifact &artifact);
/// Null where nothing takes Muon.
nlohmann::ordered_json muonAsJson(const schema::Artifact &artifact);

} // namespace lfc::inspect
