#pragma once

#include "runtime/step/Inputs.h"
#include "runtime/step/Packing.h"
#include "runtime/step/Reference.h"

namespace lfc::runtime {

/// How much of a micro-batch is filled, as `roundCount` gives it.
struct Counts {
  uint64_t tokens = 0, targets = 0, patches = 0;
  /// The most samples in any spans, runs of padding included.
  uint64_t segments = 0;
};

/// The inputs of the patches of a micro-batch's images.
class PatchInputs {
public:
  /// The inputs' names begin with `prefix`.
  PatchInputs(const schema::Artifact &artifact, Inputs &inputs, bool second,
              const std::string &prefix = "");

  /// Sets one input row, and adds to `counts`.
  void set(uint64_t inputRow, const SequenceImages &images, Counts &counts);

private:
  const schema::Batching &batching;
  ImageFormat format;
  std::span<float> patches;
  std::span<int32_t> places, spans;
};

/// Lays a data set's sequences out in the inputs of one of a task's micro-batches. Only
/// construction allocates.
class Feeder {
public:
  Feeder(const schema::Artifact &artifact, Inputs &inputs, bool second);

  /// `sequences` are places in the batch, which must fit. They and the prompts are a `Packing`'s.
  Counts fill(const Batch &batch, std::span<const uint32_t> sequences,
              std::span<const uint32_t> sharedPrompts, const ReferenceMargins &reference);

private:
  struct Range {
    uint64_t begin = 0, end = 0;
  };

  void clear();
  /// Copies the sequence's tokens from `first` on to the cursor. They keep their samples, unless
  /// they are given `sample`, with a `gap` that they do not see.
  void append(uint64_t first, uint64_t count, std::optional<Range> sample, Range gap);
  void appendInputRow();
  /// `later` are the micro-batch's sequences after this one.
  void appendCompletion(const Batch &batch, std::span<const uint32_t> later,
                        std::span<const uint32_t> sharedPrompts);
  void appendPairs(const Batch &batch, std::span<const uint32_t> sharedPrompts,
                   const ReferenceMargins &reference, Counts &counts);
  void takeSlot(Range segment, Range gap);
  /// Pads the rest of a row of the inputs, and moves to the next.
  void endInputRow(Counts &counts);
  uint64_t gatherTargets();

  const schema::Batching &batching;
  const uint64_t sides, seqLength;
  /// Of the inputs.
  const uint64_t inputRows, length;
  uint64_t spanWords = 2;
  Sequence sequence;
  PatchInputs patches;
  std::span<int32_t> tokens, targets, nextTargets, positions, sequenceLengths, numbers, spans,
      lengths, bounds;
  std::span<int32_t> countedTargets, targetTokens, tokenTargets, pairNumbers;
  std::span<int32_t> cellTokens, tokenCells, gridPositions;
  std::span<float> referenceMargins, advantages, sampledLogProbabilities;
  Range group; ///< of the completions that share the last prompt
  std::vector<int32_t> ownTargets;
  /// Where the next token and segment go, and the place in the batch of the sequence that has been
  /// read.
  uint64_t inputRow = 0, cursor = 0, slot = 0, sequenceNumber = 0;
};

} // namespace lfc::runtime
