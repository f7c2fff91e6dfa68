#include "runtime/step/Feeder.h"

#include <algorithm>

namespace lfc::runtime {
namespace {

constexpr uint64_t longSpanWords = 5, boundWords = 4;
/// Padding is cut into samples, since a library has room for few and attention within one is not
/// free. A GPU's counts are multiples of this.
constexpr uint64_t paddingRun = 128;

/// Gives the tokens of a row from `first` on such samples: none longer than `longest`, and none
/// across `computed`. Returns how many samples the row then has.
uint64_t padSpans(std::span<int32_t> spans, uint64_t words, uint64_t first, uint64_t computed,
                  uint64_t longest) {
  uint64_t length = spans.size() / words, samples = 0;
  for (uint64_t begin = first, end = 0; begin < length; begin = end) {
    end = std::min({begin < computed ? computed : length, begin + longest,
                    (begin / paddingRun + 1) * paddingRun});
    for (uint64_t at = begin; at < end; ++at) {
      std::fill_n(&spans[at * words], words, 0);
      spans[at * words] = static_cast<int32_t>(begin);
      spans[at * words + 1] = static_cast<int32_t>(end);
    }
  }
  for (uint64_t at = 0; at < length; at = spans[at * words + 1])
    ++samples;
  return samples;
}

} // namespace

PatchInputs::PatchInputs(const schema::Artifact &artifact, Inputs &inputs, bool second,
                         const std::string &prefix)
    : batching(*artifact.batching()), format(sequenceFormatOf(artifact).images) {
  uint64_t count = artifact.micro_batch_size() * format.patches;
  patches = inputs.bind<float>(prefix + "patches", count * format.valuesPerPatch(), second);
  places = inputs.bind<int32_t>(prefix + "patch_places", 4 * count, second);
  spans = inputs.bind<int32_t>(prefix + "patch_spans", 2 * count, second);
}

void PatchInputs::set(uint64_t inputRow, const SequenceImages &images, Counts &counts) {
  if (spans.empty())
    return;
  supply(patches, inputRow * images.patches.size(), images.patches);
  supply(places, inputRow * images.patchPlaces.size(), images.patchPlaces);
  supply(spans, inputRow * images.patchSpans.size(), images.patchSpans);
  uint64_t perCell = format.patchesPerCell();
  counts.patches =
      perCell * roundCount(images.usedPatches() / perCell, format.patches / perCell, batching);
  counts.segments += padSpans(spans.subspan(2 * inputRow * format.patches, 2 * format.patches), 2,
                              images.usedPatches(), counts.patches, format.patches);
}

Feeder::Feeder(const schema::Artifact &artifact, Inputs &inputs, bool second)
    : batching(*artifact.batching()), sides(sideCount(artifact.objective())),
      seqLength(artifact.seq_length()),
      inputRows(batching.slots() > 0 ? 1 : artifact.micro_batch_size() * sides),
      length(artifact.micro_batch_size() * sides * seqLength / inputRows),
      sequence(sequenceFormatOf(artifact)), patches(artifact, inputs, second) {
  auto bind = [&](std::string_view name, uint64_t each) {
    return inputs.bind<int32_t>(name, inputRows * each, second);
  };
  for (auto [input, name] : {std::pair(&tokens, "tokens"),
                             {&targets, "targets"},
                             {&nextTargets, "next_targets"},
                             {&positions, "positions"},
                             {&sequenceLengths, "sequence_lengths"},
                             {&numbers, "numbers"},
                             {&countedTargets, "counted_targets"},
                             {&targetTokens, "target_tokens"},
                             {&tokenTargets, "token_targets"},
                             {&tokenCells, "token_cells"}})
    *input = bind(name, length);
  if (targets.empty()) { // the other inputs of targets follow from these
    ownTargets.resize(inputRows * length);
    targets = ownTargets;
  }
  if (const schema::Input *own = inputs.find("spans", second);
      own && elementsOf(*own) == inputRows * length * longSpanWords)
    spanWords = longSpanWords;
  spans = bind("spans", length * spanWords);
  lengths = bind("lengths", 1);
  bounds = bind("bounds", batching.slots() * boundWords);
  uint64_t pairs = std::max(batching.slots(), inputRows) / 2;
  pairNumbers = inputs.bind<int32_t>("pair_numbers", pairs, second);
  referenceMargins = inputs.bind<float>("reference_margins", pairs, second);
  advantages = inputs.bind<float>("advantages", inputRows * length, second);
  sampledLogProbabilities =
      inputs.bind<float>("sampled_log_probabilities", inputRows * length, second);
  cellTokens = bind("cell_tokens", sequence.images.cellTokens.size());
  gridPositions = bind("grid_positions", sequence.images.positionAxes() * length);
}

Counts Feeder::fill(const Batch &batch, std::span<const uint32_t> sequences,
                    std::span<const uint32_t> sharedPrompts, const ReferenceMargins &reference) {
  clear();
  Counts counts;
  for (size_t place = 0; place < sequences.size(); ++place) {
    sequenceNumber = sequences[place];
    batch.data->readSequence(batch.position + sequenceNumber, sequence);
    if (sides == 2)
      appendPairs(batch, sharedPrompts, reference, counts);
    else if (batching.shares_prompts())
      appendCompletion(batch, sequences.subspan(place + 1), sharedPrompts);
    else
      appendInputRow();
    if (batching.slots() == 0)
      endInputRow(counts);
  }
  sequence.clear();
  while (inputRow < inputRows)
    endInputRow(counts);
  counts.targets = roundCount(gatherTargets(), length, batching);
  return counts;
}

void Feeder::clear() {
  for (std::span input : {tokens, positions, sequenceLengths, numbers, bounds})
    std::ranges::fill(input, 0);
  for (std::span input : {targets, countedTargets, targetTokens, tokenTargets, pairNumbers})
    std::ranges::fill(input, -1);
  for (std::span input : {referenceMargins, advantages, sampledLogProbabilities})
    std::ranges::fill(input, 0);
  inputRow = cursor = slot = 0;
}

void Feeder::append(uint64_t first, uint64_t count, std::optional<Range> sample, Range gap) {
  uint64_t place = inputRow * length + cursor;
  supply(tokens, place, std::span(sequence.tokens).subspan(first, count));
  supply(targets, place, std::span(sequence.targets).subspan(first, count));
  supply(positions, place, std::span(sequence.positions).subspan(first, count));
  if (!sequence.advantages.empty()) {
    supply(advantages, place, std::span(sequence.advantages).subspan(first, count));
    supply(sampledLogProbabilities, place,
           std::span(sequence.sampledLogProbabilities).subspan(first, count));
  }
  for (uint64_t at = 0; at < count && !sequenceLengths.empty(); ++at)
    sequenceLengths[place + at] =
        sequence.spans[2 * (first + at) + 1] - sequence.spans[2 * (first + at)];
  for (uint64_t at = 0; at < count && !(spans.empty() && numbers.empty()); ++at) {
    uint64_t number = sequenceNumber * sides * seqLength + first + at;
    supply(numbers, place + at, static_cast<int32_t>(number));
    Range own = sample.value_or(Range{cursor + sequence.spans[2 * (first + at)],
                                      cursor + sequence.spans[2 * (first + at) + 1]});
    std::array words = {own.begin, own.end, number, gap.begin, gap.end};
    for (uint64_t word = 0; word < spanWords; ++word)
      supply(spans, (place + at) * spanWords + word, static_cast<int32_t>(words[word]));
  }
  cursor += count;
}

void Feeder::takeSlot(Range segment, Range gap) {
  for (uint64_t at = boundWords * slot++;
       uint64_t word : {segment.begin, segment.end, gap.begin, gap.end})
    supply(bounds, at++, static_cast<int32_t>(word));
}

void Feeder::appendInputRow() {
  takeSlot({cursor, cursor + sequence.lengths[0]}, {});
  append(0, sequence.lengths[0], std::nullopt, {});
}

// A group is one sample. Its prompt comes first, and each completion has the earlier ones as its
// gap.
void Feeder::appendCompletion(const Batch &batch, std::span<const uint32_t> later,
                              std::span<const uint32_t> sharedPrompts) {
  const uint64_t shared = sharedPrompts[sequenceNumber], count = sequence.lengths[0] - shared;
  if (shared == 0) {
    group = {cursor, cursor + count};
    for (auto next = later.begin(); next != later.end() && sharedPrompts[*next] > 0; ++next)
      group.end += batch.data->sizeOf(batch.position + *next).tokens - sharedPrompts[*next];
  }
  const Range gap = shared > 0 ? Range{group.begin + shared, cursor} : Range();
  takeSlot({group.begin, cursor + count}, gap);
  append(shared, count, group, gap);
}

// A shared prompt lies before both replies, and the second does not see the first.
void Feeder::appendPairs(const Batch &batch, std::span<const uint32_t> sharedPrompts,
                         const ReferenceMargins &reference, Counts &counts) {
  for (size_t pair = 0; 2 * pair < sequence.segments.size(); ++pair) {
    uint64_t number = sequenceNumber * batching.pairs_per_row() + pair,
             shared = sharedPrompts[number];
    supply(pairNumbers, slot / 2, static_cast<int32_t>(number));
    if (!referenceMargins.empty())
      referenceMargins[slot / 2] =
          reference.at(*batch.data, batch.position + sequenceNumber, pair).value_or(0);
    Sequence::Segment chosen = sequence.segments[2 * pair],
                      rejected = sequence.segments[2 * pair + 1];
    Range first{cursor, cursor + chosen.count};
    Range second{first.end, first.end + rejected.count - shared}, gap;
    takeSlot(first, {});
    if (shared > 0) {
      gap = {first.begin + shared, first.end};
      first = second = {first.begin, second.end};
    }
    takeSlot(second, gap);
    append(chosen.first, chosen.count, first, {});
    if (batching.slots() == 0) // each has a row, and so needs no spans
      endInputRow(counts);
    append(rejected.first + shared, rejected.count - shared, second, gap);
  }
}

void Feeder::endInputRow(Counts &counts) {
  supply(lengths, inputRow, static_cast<int32_t>(cursor));
  counts.tokens = roundCount(cursor, length, batching);
  if (!spans.empty())
    counts.segments += padSpans(spans.subspan(inputRow * length * spanWords, length * spanWords),
                                spanWords, cursor, counts.tokens, seqLength);
  supply(nextTargets, inputRow * length, targets.subspan(inputRow * length + 1, length - 1));
  supply(nextTargets, (inputRow + 1) * length - 1, -1);
  supply(cellTokens, inputRow * sequence.images.cellTokens.size(), sequence.images.cellTokens);
  supply(tokenCells, inputRow * length, sequence.images.tokenCells);
  supply(gridPositions, inputRow * length * sequence.images.positionAxes(),
         sequence.images.gridPositions);
  patches.set(inputRow, sequence.images, counts);
  ++inputRow;
  cursor = 0;
}

uint64_t Feeder::gatherTargets() {
  int32_t count = 0;
  for (int32_t token = 0; !countedTargets.empty() && std::cmp_less(token, length); ++token)
    if (targets[token] >= 0) {
      countedTargets[count] = targets[token];
      supply(targetTokens, count, token);
      supply(tokenTargets, token, count++);
    }
  return count;
}

} // namespace lfc::runtime
