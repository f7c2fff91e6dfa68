// Lays a set's samples out in sequences: one to a sequence, or packed.

#include "runtime/data/Samples.h"
#include "runtime/support/Hash.h"

#include <algorithm>
#include <map>
#include <ranges>

namespace lfc::runtime {
namespace {

using schema::Objective;
using Piece = Samples::Piece;
using Side = Samples::Side;

/// A sample's last token is only a target, unless it is to be scored.
uint64_t inputsOf(const Piece &piece, const SequenceFormat &format) {
  return format.objective == Objective::Reward ? piece.length
                                               : std::max<uint32_t>(piece.length, 1) - 1;
}

/// The tokens of a sequence that a sample takes up. Its patches count for the same share of the
/// sequence as they take of the budget, if that is more, so a sequence that has room for this has
/// room for both.
uint64_t roomFor(const Piece &piece, const Side &side, const SequenceFormat &format) {
  if (!side.images)
    return inputsOf(piece, format);
  uint64_t patches =
      patchesFor(side.ids->tokensAt(piece.first, inputsOf(piece, format)), format.images);
  return std::max(inputsOf(piece, format),
                  (patches * format.seqLength + format.images.patches - 1) / format.images.patches);
}

/// Each sample, the longest first, goes to the fullest sequence that has room. A pair takes as much
/// of either side as its longer sample does. Sequences are then numbered in the order of their
/// earliest samples, so that length does not order them. Gives each sample's or pair's sequence.
std::vector<uint64_t> pack(std::span<const Piece> pieces, std::span<const Side> sides,
                           const SequenceFormat &format) {
  auto longerOf = [&](uint64_t item) -> const Piece & {
    return *std::ranges::max_element(pieces.subspan(item * sides.size(), sides.size()), {},
                                     &Piece::length);
  };
  std::vector<uint64_t> order(pieces.size() / sides.size()), sequences(order.size()), taken;
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {},
                    [&](uint64_t each) { return std::pair(~longerOf(each).length, each); });
  std::multimap<uint64_t, uint64_t> byRoom;
  for (uint64_t item : order) {
    uint64_t needed = roomFor(longerOf(item), sides.front(), format), room = format.seqLength,
             sequence = taken.size();
    if (auto found = byRoom.lower_bound(needed); found != byRoom.end()) {
      std::tie(room, sequence) = *found;
      byRoom.erase(found);
    } else {
      taken.push_back(0);
    }
    sequences[item] = sequence;
    if (++taken[sequence] < format.pairsPerSequence || sides.size() == 1)
      byRoom.emplace(room - needed, sequence);
  }
  std::vector<std::optional<uint64_t>> numbers(taken.size());
  for (uint64_t next = 0; uint64_t &sequence : sequences) {
    std::optional<uint64_t> &number = numbers[sequence];
    if (!number)
      number = next++;
    sequence = *number;
  }
  return sequences;
}

class SampleSequences final : public SequenceSource {
public:
  SampleSequences(const SequenceFormat &format, std::vector<Side> allSides,
                  std::span<const Piece> samples)
      : format(format), sides(std::move(allSides)), pieces(samples.size()) {
    std::vector<uint64_t> sequences(samples.size() / sides.size());
    std::iota(sequences.begin(), sequences.end(), 0);
    if (format.packed)
      sequences = pack(samples, sides, format);
    starts.resize(std::ranges::max(sequences) + 2);
    for (uint64_t sequence : sequences)
      starts[sequence + 1] += sides.size();
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    std::vector<uint64_t> next = starts;
    for (size_t piece = 0; piece < samples.size(); ++piece)
      pieces[next[sequences[piece / sides.size()]]++] = samples[piece];

    uint64_t hash = hashBytes(std::as_bytes(samples), 0);
    for (const Side &side : sides)
      for (const auto &file : {side.ids, side.labels, side.images})
        if (uint64_t own = file ? file->fingerprint() : 0; file)
          hash = hashBytes(std::as_bytes(std::span(&own, 1)), hash);
    if (sides.front().images && format.packed) // the budget decides the sequences
      hash = hashBytes(std::as_bytes(std::span(&format.images.patches, 1)), hash);
    text = fmt::format("{} {} ({:016x})", samples.size() / sides.size(),
                       sides.size() == 2 ? "pairs" : "samples", hash);
  }

  uint64_t sequenceCount() const override { return starts.size() - 1; }
  const std::string &fingerprint() const override { return text; }

  void checkUnchanged() const override {
    for (const Side &side : sides)
      for (const TokenFile *file : {side.ids.get(), side.labels.get(), side.images.get()})
        if (file)
          file->checkUnchanged();
  }

  SequenceSize sizeOf(uint64_t number) const override {
    SequenceSize size;
    for (uint64_t piece = starts[number]; piece < starts[number + 1]; ++piece)
      size.add(SequenceSize::ofSample(inputsOf(pieces[piece], format), pieces[piece].counted));
    size.items = itemsBefore(number + 1) - itemsBefore(number);
    return size;
  }

  uint64_t itemsBefore(uint64_t number) const override {
    return sides.size() == 2 ? starts[number] / 2 : number;
  }

  void read(uint64_t number, Sequence &sequence) const override {
    for (uint64_t index = starts[number]; index < starts[number + 1]; ++index) {
      const Piece &piece = pieces[index];
      size_t side = index % sides.size();
      bool isScored = format.objective == Objective::Reward;
      auto [tokens, targets] = sequence.append(side, inputsOf(piece, format));
      if (tokens.empty())
        continue;
      sides[side].ids->read(piece.first, tokens);
      if (format.images.patches > 0)
        sequence.images.add(sides[side].imagesAt(piece.first), tokens,
                            tokens.data() - sequence.tokens.data());
      if (!isScored) {
        sides[side].labels->read(piece.first + 1, targets);
        continue;
      }
      size_t last = tokens.size() - 1;
      while (last > 0 && tokens[last] == format.paddingToken)
        --last;
      targets[last] = 0;
    }
  }

private:
  SequenceFormat format;
  std::vector<Side> sides;
  /// Sequence i has those from starts[i] up to the next.
  std::vector<Piece> pieces;
  std::vector<uint64_t> starts;
  std::string text;
};

} // namespace

StoredImages Side::imagesAt(uint64_t first) const {
  if (!images)
    return {};
  auto numbers = std::views::iota(uint64_t{0}, ids->sequenceCount());
  uint64_t number = *std::ranges::partition_point(numbers, [&](uint64_t each) {
    TokenFile::Run run = ids->sequence(each);
    return run.first + run.count <= first;
  });
  return images->bytesOf(images->sequence(number));
}

std::shared_ptr<const SequenceSource> Samples::sequencesOf(uint64_t first, uint64_t count) const {
  return std::make_shared<SampleSequences>(
      format, sides, std::span(pieces).subspan(first * sides.size(), count * sides.size()));
}

} // namespace lfc::runtime
