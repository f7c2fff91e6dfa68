#include "runtime/data/Dataset.h"

#include "runtime/data/Permutation.h"
#include "runtime/data/Prompts.h"
#include "runtime/data/Samples.h"

#include <cmath>

namespace lfc::runtime {
namespace {

constexpr uint64_t wholeShare = uint64_t{1} << 32;
/// Validation sequences do not depend on the run's seed, so that runs can be compared.
constexpr uint64_t validationSeed = 0x76616C6964617465;

uint64_t divideUp(uint64_t a, uint64_t b) { return (a + b - 1) / b; }

/// How many of the first `sequences` go to a source with this share.
uint64_t sequencesTaken(uint64_t sequences, uint64_t share) {
  return static_cast<uint64_t>((static_cast<__uint128_t>(sequences) * share + wholeShare / 2) >>
                               32);
}

/// Pretraining's sequences, which are cut from one stream of tokens.
class StreamSequences final : public SequenceSource {
public:
  StreamSequences(std::shared_ptr<const TokenFile> tokens, const SequenceFormat &format)
      : file(std::move(tokens)), format(format),
        text(fmt::format("{} tokens ({:016x})", file->size(), file->fingerprint())) {}

  uint64_t sequenceCount() const override { return (file->size() - 1) / format.seqLength; }
  SequenceSize sizeOf(uint64_t /*number*/) const override {
    return SequenceSize::ofSample(format.seqLength, format.seqLength);
  }
  const std::string &fingerprint() const override { return text; }
  void checkUnchanged() const override { file->checkUnchanged(); }

  void read(uint64_t number, Sequence &sequence) const override {
    for (uint64_t first = number * format.seqLength, end = first + format.seqLength; first < end;) {
      uint64_t next = format.packed ? std::min(end, file->nextDocument(first)) : end;
      auto [tokens, targets] = sequence.append(0, next - first);
      file->read(first, tokens);
      file->read(first + 1, targets);
      first = next;
    }
  }

private:
  std::shared_ptr<const TokenFile> file;
  SequenceFormat format;
  std::string text;
};

/// A set's source, and the source of the share that is held out of it, if any is.
using Parts = std::pair<Dataset::Source, Dataset::Source>;

bool isRandom(const TokenFile::Name &name) { return name.prefix == "random"; }

/// How many of `count` sequences or samples go to validation.
uint64_t heldOf(uint64_t count, std::optional<double> share, const TokenFile::Name &name,
                const char *unit) {
  if (!share)
    return 0;
  uint64_t held = std::max(1LL, std::llround(*share * static_cast<double>(count)));
  if (held >= count)
    throw Shared<InputError>(
        "data.validation: a share of {} takes all {} {} of {}; use more data, a "
        "smaller share or a shorter seq_length",
        *share, count, unit, name.prefix);
  return held;
}

Parts partsOf(const std::shared_ptr<const SequenceSource> &set, const TokenFile::Name &name,
              std::optional<double> share, const char *unit) {
  uint64_t held = heldOf(set->sequenceCount(), share, name, unit),
           kept = set->sequenceCount() - held;
  return {{set, 0, kept}, {set, kept, held}};
}

Parts partsOf(const std::shared_ptr<const TokenFile> &file, const TokenFile::Name &name,
              const SequenceFormat &format, std::optional<double> share) {
  if (file->size() <= format.seqLength)
    throw Shared<InputError>(
        "{}: {} has {} tokens, but one sequence of seq_length {} needs {}; use "
        "more data or a shorter seq_length",
        name.key, name.prefix, file->size(), format.seqLength, format.seqLength + 1);
  return partsOf(std::make_shared<StreamSequences>(file, format), name, share, "sequences");
}

/// Samples are held out before they are packed, so that their lengths have no part in it.
Parts partsOf(const Samples &samples, const TokenFile::Name &name, std::optional<double> share) {
  auto source = [&](uint64_t first, uint64_t count) {
    auto set = count > 0 ? samples.sequencesOf(first, count) : nullptr;
    return Dataset::Source{set, 0, set ? set->sequenceCount() : 0};
  };
  uint64_t held = heldOf(samples.size(), share, name, "samples"), kept = samples.size() - held;
  return {source(0, kept), source(kept, held)};
}

std::vector<Parts> openSets(const std::vector<TokenFile::Name> &names, const DataOptions &options,
                            const SequenceFormat &format, Job &job, Log &log) {
  bool isText = format.objective == schema::Objective::Pretrain;
  std::vector<TokenFile::Name> texts = names;
  std::erase_if(texts, [&](const TokenFile::Name &name) { return !isText || isRandom(name); });
  auto files = TokenFile::open(texts, format.vocabulary, job, log);

  std::vector<Parts> sets;
  std::optional<double> share = options.validationShare;
  for (auto file = files.begin(); const TokenFile::Name &name : names) {
    if (isRandom(name) && share)
      throw Shared<InputError>("data.validation is a share, but `random` data has no size; set "
                               "data.validation to a path or to `random`");
    const bool hasPrompts = format.longestPrompt > 0;
    if (isRandom(name) && (takesPairs(format.objective) || hasPrompts))
      throw Shared<InputError>("{} is `random`, but task={} needs {}; name some", name.key,
                               taskName(format.objective), hasPrompts ? "prompts" : "pairs");
    if (isRandom(name))
      sets.emplace_back();
    else if (isText)
      sets.push_back(partsOf(*file++, name, format, share));
    else if (hasPrompts)
      sets.push_back(partsOf(std::make_shared<Prompts>(name, format, options.tooLong, job, log),
                             name, share, "prompts"));
    else
      sets.push_back(partsOf(Samples(name, format, options.tooLong, job, log), name, share));
  }
  return sets;
}

} // namespace

Dataset::Dataset(std::vector<Source> allSources, SequenceFormat format, bool shuffle, uint64_t seed)
    : sources(std::move(allSources)), shares(sources.size()), format(std::move(format)),
      shuffle(shuffle), seed(seed) {
  double remaining = 0;
  uint64_t sequences = 0;
  for (size_t index = sources.size(); index-- > 0;) {
    remaining += sources[index].weight;
    shares[index] = std::llround(sources[index].weight / remaining * wholeShare);
    sequences += sources[index].sequences;
  }
  for (Source &source : sources)
    source.weight /= remaining;
  if (std::ranges::all_of(sources, [](const Source &source) { return source.set != nullptr; }))
    sequencesInEpoch = sequences;
}

uint64_t Dataset::batchSequences(uint64_t position, uint64_t batchSize) const {
  return sequencesInEpoch ? std::min(batchSize, *sequencesInEpoch - position % *sequencesInEpoch)
                          : batchSize;
}

uint64_t Dataset::batchCount(uint64_t begin, uint64_t end, uint64_t batchSize) const {
  if (!sequencesInEpoch)
    return divideUp(end - begin, batchSize);
  uint64_t head = std::min(end - begin, *sequencesInEpoch - begin % *sequencesInEpoch);
  uint64_t rest = end - begin - head;
  return divideUp(head, batchSize) +
         rest / *sequencesInEpoch * divideUp(*sequencesInEpoch, batchSize) +
         divideUp(rest % *sequencesInEpoch, batchSize);
}

Dataset::Place Dataset::locate(uint64_t position) const {
  // Each source in turn takes its share of the positions, evenly spaced, and the rest are numbered
  // anew for the next. The last has the whole share. So each sees positions 0, 1, 2... of its own.
  size_t index = 0;
  while (sequencesTaken(position + 1, shares[index]) == sequencesTaken(position, shares[index]))
    position -= sequencesTaken(position, shares[index++]);
  position = sequencesTaken(position, shares[index]);

  const Source &source = sources[index];
  uint64_t key = splitMix(seed, index);
  if (!source.set)
    return {nullptr, position, key};
  uint64_t sequence = position % source.sequences;
  if (shuffle)
    sequence = permute(sequence, source.sequences, splitMix(key, position / source.sequences));
  return {source.set.get(), source.firstSequence + sequence, key};
}

void Dataset::readSequence(uint64_t position, Sequence &sequence) const {
  sequence.clear();
  Place place = locate(position);
  if (place.set)
    return place.set->read(place.sequence, sequence);
  auto draw = [&](uint64_t at) {
    return static_cast<int32_t>(splitMix(place.key, place.sequence * format.seqLength + at) %
                                format.vocabulary);
  };
  auto [tokens, targets] = sequence.append(0, format.seqLength);
  for (size_t at = 0; at < tokens.size(); ++at) {
    tokens[at] = draw(at);
    targets[at] = draw(at + 1);
  }
}

SequenceSize Dataset::sizeOf(uint64_t position, uint64_t sequences) const {
  SequenceSize size{.items = 0};
  for (uint64_t end = position + sequences; position < end; ++position) {
    Place place = locate(position);
    size.add(place.set ? place.set->sizeOf(place.sequence)
                       : SequenceSize::ofSample(format.seqLength, format.seqLength));
  }
  return size;
}

std::string Dataset::fingerprint() const {
  std::string text;
  for (const Source &source : sources) {
    if (!text.empty())
      text += " + ";
    if (sources.size() > 1)
      text += fmt::format("{:.9g} x ", source.weight);
    text += source.set ? source.set->fingerprint() : "random";
  }
  return text;
}

void Dataset::checkUnchanged() const {
  for (const Source &source : sources)
    if (source.set)
      source.set->checkUnchanged();
}

void Data::checkUnchanged() const {
  training.checkUnchanged();
  if (validation)
    validation->checkUnchanged();
}

Data openData(const DataOptions &options, const SequenceFormat &format, uint64_t seed, Job &job,
              Log &log) {
  std::vector<TokenFile::Name> names;
  names.reserve(options.paths.size() + 1);
  for (const WeightedPath &path : options.paths)
    names.push_back({"data.path", path.path});
  if (options.validationPath)
    names.push_back({"data.validation", *options.validationPath});
  std::vector<Parts> sets = openSets(names, options, format, job, log);

  std::vector<Dataset::Source> training, validation;
  for (size_t index = 0; index < options.paths.size(); ++index) {
    auto &[kept, held] = sets[index];
    if (options.blendsBySize && !kept.set)
      throw Shared<InputError>("data.path is a list, which is blended by size, but `random` has "
                               "none; give each set a weight");
    kept.weight = held.weight =
        options.blendsBySize ? static_cast<double>(kept.sequences) : options.paths[index].weight;
    training.push_back(kept);
    if (options.validationShare)
      validation.push_back(held);
  }
  if (options.validationPath)
    validation.push_back(sets.back().first);

  Data data{Dataset(std::move(training), format, options.shuffle, seed)};
  if (!validation.empty())
    data.validation.emplace(std::move(validation), format, options.shuffle, validationSeed);
  return data;
}

} // namespace lfc::runtime
