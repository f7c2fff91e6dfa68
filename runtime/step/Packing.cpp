#include "runtime/step/Packing.h"

#include "runtime/artifact/Mesh.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <ranges>

namespace lfc::runtime {
namespace {

/// How many first tokens a pair has in common, none of them with a target.
uint32_t commonPrefix(const Sequence &sequence, size_t pair) {
  Sequence::Segment chosen = sequence.segments[2 * pair],
                    rejected = sequence.segments[2 * pair + 1];
  uint32_t shared = 0;
  for (; shared < std::min(chosen.count, rejected.count); ++shared)
    if (uint32_t own = chosen.first + shared, other = rejected.first + shared;
        sequence.tokens[own] != sequence.tokens[other] || sequence.targets[own] >= 0 ||
        sequence.targets[other] >= 0)
      break;
  return shared;
}

} // namespace

SequenceFormat sequenceFormatOf(const schema::Artifact &artifact) {
  SequenceFormat format{artifact.seq_length(), artifact.model()->vocabulary(),
                        dataObjective(artifact), artifact.packed(),
                        artifact.batching()->pairs_per_row()};
  format.paddingToken = artifact.model()->padding_token();
  format.images = imageFormatOf(artifact);
  if (const schema::Rollouts *rollouts = artifact.rollouts()) // the last token is only a target
    format.longestPrompt = artifact.seq_length() + 1 - rollouts->max_tokens();
  return format;
}

uint64_t roundCount(uint64_t count, uint64_t most, const schema::Batching &batching) {
  uint64_t unit = batching.granule();
  if (unit > 1)
    unit = std::max(unit, std::bit_floor(count) / 8);
  return std::min(most, (std::max<uint64_t>(count, 1) + unit - 1) / unit * unit);
}

Packing::Packing(const schema::Artifact &artifact)
    : artifact(artifact), batching(*artifact.batching()),
      replicas(MeshPoint(artifact, 0).countOver(*artifact.replica_axes())),
      microBatches(artifact.global_batch_size() / artifact.micro_batch_size() / replicas),
      sides(sideCount(artifact.objective())),
      room(artifact.micro_batch_size() * sides * artifact.seq_length()),
      sequenceLoads(artifact.global_batch_size()), bins(microBatches * replicas),
      order(sequenceLoads.size()), prompts(sequenceLoads.size() * batching.pairs_per_row()) {
  if (batching.shares_prompts() && sides == 2)
    scratch.emplace(sequenceFormatOf(artifact));
}

uint64_t Packing::turnOf(uint64_t microBatch) const {
  if (batching.least_micro_batches() == 1 || used == microBatches)
    return microBatch;
  return microBatch + 1 == microBatches ? used - 1 : microBatch + 1 < used ? microBatch : used;
}

std::span<const uint32_t> Packing::sequencesOf(uint64_t microBatch, uint64_t replica) const {
  return std::ranges::equal_range(
      placed, turnOf(microBatch) * replicas + replica, {},
      [&](uint32_t sequence) -> uint64_t { return sequenceLoads[sequence].bin; });
}

void Packing::plan(const Batch &batch) {
  measure(batch);
  std::span sequences = std::span(order).first(batch.sequences);
  std::iota(sequences.begin(), sequences.end(), 0);
  used = microBatches;
  if (hasGroups())
    cutIntoRuns(batch.sequences);
  else if (batching.slots() > 0)
    spread(batch.sequences);
  else
    for (uint32_t sequence : sequences)
      sequenceLoads[sequence].bin = sequence / artifact.micro_batch_size();
  std::ranges::sort(sequences, {}, [&](uint32_t sequence) {
    return std::pair(sequenceLoads[sequence].bin, sequence);
  });
  placed = sequences;
  describe(batch.sequences);
  work.size.add({.targets = batch.idleTargets, .items = batch.idleSequences});
}

void Packing::measure(const Batch &batch) {
  work = {};
  laidTokens = 0;
  for (uint64_t sequence = 0; sequence < batch.sequences; ++sequence) {
    SequenceSize size = batch.data->sizeOf(batch.position + sequence);
    sequenceLoads[sequence] = {size.tokens, size.items};
    if (scratch) {
      batch.data->readSequence(batch.position + sequence, *scratch);
      for (size_t pair = 0; pair < size.items; ++pair) {
        uint64_t shared = prompts[sequence * batching.pairs_per_row() + pair] =
            commonPrefix(*scratch, pair);
        sequenceLoads[sequence].tokens -= shared;
        size.squares -= static_cast<double>(shared * shared);
      }
    }
    if (hasGroups()) {
      Dataset::Place place = batch.data->locate(batch.position + sequence);
      prompts[sequence] = sequence > 0 ? place.set->sharedTokens(place.sequence) : 0;
      size.squares -= std::pow(prompts[sequence], 2);
      laidTokens -= prompts[sequence];
    }
    work.size.add(size);
    laidTokens += sequenceLoads[sequence].tokens;
  }
}

uint64_t Packing::leastMicroBatches() const {
  return batching.least_micro_batches() > 2 ? microBatches : batching.least_micro_batches();
}

uint64_t Packing::runsWithin(uint64_t limit, uint64_t sequences) {
  Load run;
  for (uint64_t sequence = 0; sequence < sequences; ++sequence) {
    Load &own = sequenceLoads[sequence];
    if (run.items > 0 &&
        (run.tokens + own.tokens - prompts[sequence] > limit || run.items == batching.slots()))
      run = {.bin = run.bin + 1};
    run.tokens += own.tokens - (run.items++ > 0 ? prompts[sequence] : 0);
    own.bin = run.bin;
  }
  return run.bin + 1;
}

// Any micro_batch_size sequences fit in a bin, so all the bins are always enough.
void Packing::cutIntoRuns(uint64_t sequences) {
  used = std::max(leastMicroBatches(), (runsWithin(room, sequences) + replicas - 1) / replicas);
  uint64_t limit =
      *std::ranges::partition_point(std::views::iota(uint64_t{1}, room + 1), [&](uint64_t each) {
        return runsWithin(each, sequences) > used * replicas;
      });
  runsWithin(limit, sequences);
  for (uint64_t sequence = 1; sequence < sequences; ++sequence) {
    if (sequenceLoads[sequence].bin != sequenceLoads[sequence - 1].bin)
      laidTokens += std::exchange(prompts[sequence], 0);
    sequenceLoads[sequence].tokens -= prompts[sequence];
  }
}

void Packing::spread(uint64_t sequences) {
  std::ranges::sort(std::span(order).first(sequences), {}, [&](uint32_t sequence) {
    return std::pair(~sequenceLoads[sequence].tokens, sequence);
  });
  uint64_t wanted = laidTokens / replicas / std::clamp<uint64_t>(batching.fill_tokens(), 1, room);
  for (used = std::max(leastMicroBatches(), std::min(wanted, sequences / replicas));
       used < microBatches; used += 1 + used / 32)
    if (fitsIn(used * replicas, sequences))
      return;
  used = microBatches;
  if (!fitsIn(bins.size(), sequences)) // but any micro_batch_size sequences do
    for (uint64_t place = 0; place < sequences; ++place)
      sequenceLoads[order[place]].bin = place % bins.size();
}

bool Packing::fitsIn(uint64_t binCount, uint64_t sequences) {
  auto isFuller = [](const Load &a, const Load &b) {
    return std::tie(a.tokens, a.items, a.bin) > std::tie(b.tokens, b.items, b.bin);
  };
  std::span open = std::span(bins).first(binCount);
  for (uint32_t bin = 0; bin < binCount; ++bin)
    open[bin] = {.bin = bin}; // which makes a heap
  for (uint32_t sequence : std::span(order).first(sequences)) {
    if (open.empty())
      return false;
    std::ranges::pop_heap(open, isFuller);
    Load &bin = open.back();
    bin.tokens += sequenceLoads[sequence].tokens;
    bin.items += sequenceLoads[sequence].items;
    sequenceLoads[sequence].bin = bin.bin;
    if (bin.tokens > room || bin.items * sides > batching.slots())
      return false;
    if (bin.items * sides == batching.slots())
      open = open.first(open.size() - 1);
    else
      std::ranges::push_heap(open, isFuller);
  }
  return true;
}

void Packing::describe(uint64_t sequences) {
  std::ranges::fill(bins, Load());
  for (const Load &sequence : std::span(sequenceLoads).first(sequences))
    bins[sequence.bin].tokens += sequence.tokens;
  double computed = 0;
  for (const Load &bin : std::span(bins).first(used * replicas))
    computed += static_cast<double>(room) -
                batching.skipped_share() *
                    static_cast<double>(room - roundCount(bin.tokens, room, batching));
  work.padding = std::max(0.0, 1 - static_cast<double>(laidTokens) / computed);

  auto length = static_cast<double>(artifact.seq_length());
  double full = static_cast<double>(artifact.global_batch_size() * sides) * length;
  double ofTokens = artifact.step_flops() - artifact.attention_flops() - artifact.target_flops();
  work.flops = (ofTokens * static_cast<double>(laidTokens) +
                artifact.target_flops() * static_cast<double>(work.size.targets) +
                artifact.attention_flops() * work.size.squares / length) /
               full;
}

} // namespace lfc::runtime
