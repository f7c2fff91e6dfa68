#pragma once

#include "runtime/data/Dataset.h"

namespace lfc::runtime {

SequenceFormat sequenceFormatOf(const schema::Artifact &artifact);

/// What a count becomes on the device, where `most` is all that there is room for. It is never 0.
uint64_t roundCount(uint64_t count, uint64_t most, const schema::Batching &batching);

/// What a step works on.
struct Workload {
  SequenceSize size{.items = 0};
  /// The share of the tokens that all ranks compute which are not real.
  double padding = 0;
  /// Of the matmuls and attention that the real tokens need.
  double flops = 0;
};

/// Shares a step's sequences among its micro-batches and replicas: evenly by their tokens, and
/// among no more micro-batches than they need. All ranks come to the same. Only construction
/// allocates.
class Packing {
public:
  explicit Packing(const schema::Artifact &artifact);

  void plan(const Batch &batch);

  const Workload &workload() const { return work; }
  /// How many micro-batches run.
  uint64_t count() const { return used; }
  bool runs(uint64_t microBatch) const { return turnOf(microBatch) < used; }
  /// By their places in the batch, in order.
  std::span<const uint32_t> sequencesOf(uint64_t microBatch, uint64_t replica) const;
  /// For each of the batch's pairs, by its number, the first tokens that are laid out only once. Or
  /// for each completion, those that the one before it in its micro-batch has laid out.
  std::span<const uint32_t> sharedPrompts() const { return prompts; }

private:
  struct Load {
    uint64_t tokens = 0, items = 0;
    uint32_t bin = 0;
  };

  /// Its place among those that run.
  uint64_t turnOf(uint64_t microBatch) const;
  void measure(const Batch &batch);
  uint64_t leastMicroBatches() const;
  /// Whether neighbours share a prompt, as a group's completions do.
  bool hasGroups() const { return batching.shares_prompts() && sides == 1; }
  /// Keeps the sequences in order, in as few bins as they need, and those as even as can be.
  void cutIntoRuns(uint64_t sequences);
  /// Fills one bin after another up to `limit` tokens, and returns how many that takes.
  uint64_t runsWithin(uint64_t limit, uint64_t sequences);
  void spread(uint64_t sequences);
  /// Gives each sequence, the longest first, to the emptiest bin. False if one does not fit there.
  bool fitsIn(uint64_t binCount, uint64_t sequences);
  void describe(uint64_t sequences);

  const schema::Artifact &artifact;
  const schema::Batching &batching;
  const uint64_t replicas, microBatches, sides;
  /// The tokens that a replica's micro-batch has room for.
  const uint64_t room;
  std::optional<Sequence> scratch; ///< for finding shared prompts
  std::vector<Load> sequenceLoads, bins;
  /// The sequences by length, and in the end by bin. A bin is one replica's part of a micro-batch.
  std::vector<uint32_t> order;
  std::vector<uint32_t> prompts;
  std::span<const uint32_t> placed;
  uint64_t used = 0, laidTokens = 0;
  Workload work;
};

} // namespace lfc::runtime
