#include "runtime/data/Samples.h"

#include <algorithm>

namespace lfc::runtime {
namespace {

using schema::Objective;
using Piece = Samples::Piece;
using Side = Samples::Side;

struct Survey {
  std::vector<Piece> run(const TokenFile *mask, Log &log) {
    checkAligned(*sides.front().ids, mask);
    for (const Side &side : sides)
      checkAligned(*side.ids, side.labels.get());
    checkImageFile();
    for (uint64_t number = 0; number < sides.front().ids->sequenceCount(); ++number)
      if (sides.size() == 2)
        add(number, {sides[0].ids->sequence(number), sides[1].ids->sequence(number)});
      else
        for (TokenFile::Run sample : samplesIn(sides[0].ids->sequence(number), mask))
          add(number, {sample});
    if (cut + dropped > 0)
      log.note("{}: for seq_length {}, {} samples were cut and {} dropped", name.key,
               format.seqLength, cut, dropped);
    if (format.images.patches > 0 && !sides.front().images)
      log.note("{}: {} has no images. If no other set has any, data.patch_budget=0 saves the "
               "vision tower's work",
               name.key, name.prefix);
    if (std::ranges::none_of(pieces, &Piece::counted))
      throw InputError("{}: no token of {} counts{}", name.key, name.prefix,
                       cut + dropped > 0 ? " once its samples fit a sequence; raise seq_length"
                                         : ", as none has a label; prepare the data again");
    return std::move(pieces);
  }

  void checkAligned(const TokenFile &ids, const TokenFile *other) const {
    uint64_t count = sides.front().ids->sequenceCount();
    bool aligned = ids.sequenceCount() == count && (!other || other->sequenceCount() == count);
    for (uint64_t number = 0; aligned && other && number < count; ++number)
      aligned = other->sequence(number).count == ids.sequence(number).count;
    if (!aligned)
      throw InputError("{}: the files of {} do not have the same samples; copy or prepare the data "
                       "again",
                       name.key, name.prefix);
  }

  void checkImageFile() const {
    const TokenFile *images = sides.front().images.get();
    if (images && format.images.patches == 0)
      throw InputError("{}: {} has images, but the program takes none; use a model that does, "
                       "with data.patch_budget=max",
                       name.key, name.prefix);
    if (images && images->sequenceCount() != sides.front().ids->sequenceCount())
      throw InputError("{}: {} has images for {} samples of {}; copy or prepare the data again",
                       name.key, name.prefix, images->sequenceCount(),
                       sides.front().ids->sequenceCount());
  }

  /// Checks a sample's images, and gives the most tokens that it may keep if it is too long.
  uint64_t fitImages(uint64_t number, TokenFile::Run run) const {
    const Side &side = sides.front();
    std::vector<int32_t> tokens = side.ids->tokensAt(run.first, run.count);
    StoredImages images =
        side.images ? side.images->bytesOf(side.images->sequence(number)) : StoredImages();
    try {
      if (!images.empty() && (run.first != side.ids->sequence(number).first ||
                              (run.count > 0 && tokens.back() == format.images.imageToken)))
        throw InputError("has images, but is packed with another sample or ends in an image");
      if (!side.images && patchesFor(tokens, format.images) > 0)
        throw InputError("has image tokens, but there is no {}.idx",
                         sampleFile(name.prefix, "images"));
      checkImages(images, tokens, format.images);
    } catch (const InputError &error) {
      throw InputError("{}: sample {} of {} {}; prepare the data again, for this model", name.key,
                       number + 1, name.prefix, error.what());
    }
    uint64_t inputs = lengthWithWholeImages(images, tokens, longest - 1, format.images);
    uint64_t patches = patchesFor(std::span(tokens).first(inputs), format.images);
    if (patches > format.images.patches && (run.count <= longest || tooLong == TooLong::Cut))
      throw InputError(
          "{}: the images of sample {} of {} have {} patches, but data.patch_budget is "
          "{}; raise that, or prepare the data again with this recipe",
          name.key, number + 1, name.prefix, patches, format.images.patches);
    return inputs + 1;
  }

  /// MindSpeed may have packed a sequence already. Its mask then numbers the samples, and is 0 on
  /// padding.
  static std::vector<TokenFile::Run> samplesIn(TokenFile::Run sequence, const TokenFile *mask) {
    if (!mask || sequence.count == 0)
      return {sequence};
    std::vector<int32_t> numbers = mask->tokensAt(sequence.first, sequence.count);
    std::vector<TokenFile::Run> samples;
    for (size_t at = 0; at < numbers.size(); ++at) {
      if (numbers[at] == 0)
        continue;
      if (at == 0 || numbers[at] != numbers[at - 1])
        samples.push_back({sequence.first + at, 0});
      ++samples.back().count;
    }
    return samples;
  }

  void add(uint64_t number, std::vector<TokenFile::Run> runs) {
    uint64_t length = std::ranges::max(runs, {}, &TokenFile::Run::count).count;
    uint64_t kept = format.images.patches > 0 ? fitImages(number, runs.front()) : longest;
    if (length > longest) {
      if (tooLong == TooLong::Error)
        throw InputError("{}: sample {} of {} has {} tokens, but seq_length {} takes {} at most; "
                         "raise that, or set data.too_long to drop or cut",
                         name.key, number + 1, name.prefix, length, format.seqLength, longest);
      for (TokenFile::Run &run : runs)
        run.count = std::min(run.count, kept);
      auto idsOf = [&](size_t side) {
        return sides[side].ids->tokensAt(runs[side].first, runs[side].count);
      };
      if (tooLong == TooLong::Drop || (runs.size() == 2 && idsOf(0) == idsOf(1))) {
        ++dropped;
        return;
      }
      ++cut;
    }
    for (size_t side = 0; side < runs.size(); ++side) {
      auto [first, count] = runs[side];
      uint64_t counted = count;
      if (format.objective != Objective::Reward && count > 0)
        counted = std::ranges::count_if(sides[side].labels->tokensAt(first + 1, count - 1),
                                        [](int32_t label) { return label >= 0; });
      pieces.push_back({first, static_cast<uint32_t>(count), static_cast<uint32_t>(counted)});
    }
  }

  const TokenFile::Name &name;
  const SequenceFormat &format;
  TooLong tooLong;
  const std::vector<Side> &sides;
  uint64_t longest = longestSample(format.seqLength, format.objective), cut = 0, dropped = 0;
  std::vector<Piece> pieces;
};

} // namespace

std::vector<Piece> surveySamples(const TokenFile::Name &name, const SequenceFormat &format,
                                 TooLong tooLong, const std::vector<Side> &sides,
                                 const TokenFile *mask, Log &log) {
  return Survey{name, format, tooLong, sides}.run(mask, log);
}

} // namespace lfc::runtime
