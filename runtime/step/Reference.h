// DPO needs one number a pair from its reference model. Those are computed before the first step,
// by the program's own `evaluate`, so no second model is ever in memory.

#pragma once

#include "runtime/data/Dataset.h"

#include <map>

namespace lfc::runtime {

class Stepper;

class ReferenceMargins {
public:
  /// Of one of a sequence's pairs; empty if it has not been computed.
  std::optional<float> at(const Dataset &data, uint64_t position, uint64_t pair = 0) const;
  bool covers(const Batch &all) const;
  /// Computes what is missing of these sequences, with the weights that are on the devices.
  void compute(const Batch &all, const schema::Artifact &artifact, Stepper &stepper, Log &log,
               const std::function<void()> &afterBatch);

  /// As a checkpoint holds them. What is missing or damaged there is simply not loaded, and what is
  /// here stays. All ranks load together, and one saves.
  void load(const std::filesystem::path &checkpoint, const schema::Artifact &artifact, Job &job);
  void save(const std::filesystem::path &checkpoint, const schema::Artifact &artifact) const;

private:
  /// By a set's fingerprint: each pair's, or NaN.
  std::map<std::string, std::vector<float>> sets;
};

} // namespace lfc::runtime
