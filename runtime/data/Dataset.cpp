#include "runtime/data/Dataset.h"

#include "runtime/data/Permutation.h"
#include "runtime/support/Error.h"

#include <algorithm>
#include <cmath>

namespace lfc::runtime {
namespace {

constexpr uint64_t wholeShare = uint64_t{1} << 32;
/// Validation rows do not depend on the run's seed, so that runs can be compared.
constexpr uint64_t validationSeed = 0x76616C6964617465;

uint64_t divideUp(uint64_t a, uint64_t b) { return (a + b - 1) / b; }

/// How many of the first `rows` go to a source with this share.
uint64_t rowsTaken(uint64_t rows, uint64_t share) {
  return static_cast<uint64_t>((static_cast<__uint128_t>(rows) * share + wholeShare / 2) >> 32);
}

/// The source of each of `names`, with a weight of 1.
std::vector<Dataset::Source> openSources(const std::vector<TokenFile::Name> &names,
                                         RowFormat format, Job &job, Log &log) {
  auto isRandom = [](const TokenFile::Name &name) { return name.prefix == "random"; };
  std::vector<TokenFile::Name> stored = names;
  std::erase_if(stored, isRandom);
  auto files = TokenFile::open(stored, format.vocabulary, job, log);

  std::vector<Dataset::Source> sources(names.size());
  for (size_t index = 0, next = 0; index < names.size(); ++index) {
    if (isRandom(names[index]))
      continue;
    const auto &file = files[next++];
    if (file->size() <= format.seqLength)
      throw Shared<InputError>("{}: {} has {} tokens, but one row of seq_length {} needs {}; use "
                               "more data or a shorter seq_length",
                               names[index].key, names[index].prefix, file->size(),
                               format.seqLength, format.seqLength + 1);
    sources[index] = {file, 0, (file->size() - 1) / format.seqLength};
  }
  return sources;
}

/// Takes the last rows away from `source`, and returns them.
Dataset::Source holdOut(Dataset::Source &source, double share, const std::string &path) {
  if (!source.file)
    throw Shared<InputError>("data.validation is a share, but `random` data has no size; set "
                             "data.validation to a path or to `random`");
  uint64_t held = std::max(1LL, std::llround(share * static_cast<double>(source.rows)));
  if (held >= source.rows)
    throw Shared<InputError>(
        "data.validation: a share of {} takes all {} rows of {}; use more data, a "
        "smaller share or a shorter seq_length",
        share, source.rows, path);
  source.rows -= held;
  return {source.file, source.rows, held, source.weight};
}

} // namespace

Dataset::Dataset(std::vector<Source> allSources, RowFormat format, bool shuffle, uint64_t seed)
    : sources(std::move(allSources)), shares(sources.size()), format(format), shuffle(shuffle),
      seed(seed) {
  double remaining = 0;
  uint64_t rows = 0;
  for (size_t index = sources.size(); index-- > 0;) {
    remaining += sources[index].weight;
    shares[index] = std::llround(sources[index].weight / remaining * wholeShare);
    rows += sources[index].rows;
  }
  for (Source &source : sources)
    source.weight /= remaining;
  if (std::ranges::all_of(sources, [](const Source &source) { return source.file != nullptr; }))
    rowsInEpoch = rows;
}

uint64_t Dataset::batchRows(uint64_t position, uint64_t batchSize) const {
  return rowsInEpoch ? std::min(batchSize, *rowsInEpoch - position % *rowsInEpoch) : batchSize;
}

uint64_t Dataset::batchCount(uint64_t begin, uint64_t end, uint64_t batchSize) const {
  if (!rowsInEpoch)
    return divideUp(end - begin, batchSize);
  uint64_t head = std::min(end - begin, *rowsInEpoch - begin % *rowsInEpoch);
  uint64_t rest = end - begin - head;
  return divideUp(head, batchSize) + rest / *rowsInEpoch * divideUp(*rowsInEpoch, batchSize) +
         divideUp(rest % *rowsInEpoch, batchSize);
}

void Dataset::readRow(uint64_t position, std::span<int32_t> tokens) const {
  // Each source in turn takes its share of the positions, evenly spaced, and the rest are numbered
  // anew for the next. The last has the whole share. So each sees positions 0, 1, 2... of its own.
  size_t index = 0;
  while (rowsTaken(position + 1, shares[index]) == rowsTaken(position, shares[index]))
    position -= rowsTaken(position, shares[index++]);
  position = rowsTaken(position, shares[index]);

  const Source &source = sources[index];
  uint64_t key = splitMix(seed, index);
  if (!source.file) {
    for (size_t at = 0; at < tokens.size(); ++at)
      tokens[at] =
          static_cast<int32_t>(splitMix(key, position * format.seqLength + at) % format.vocabulary);
    return;
  }
  uint64_t row = position % source.rows;
  if (shuffle)
    row = permute(row, source.rows, splitMix(key, position / source.rows));
  source.file->read((source.firstRow + row) * format.seqLength, tokens);
}

std::string Dataset::fingerprint() const {
  std::string text;
  for (const Source &source : sources) {
    if (!text.empty())
      text += " + ";
    if (sources.size() > 1)
      text += fmt::format("{:.9g} x ", source.weight);
    text += source.file ? fmt::format("{} tokens ({:016x})", source.file->size(),
                                      source.file->fingerprint())
                        : "random";
  }
  return text;
}

Data openData(const DataOptions &options, RowFormat format, uint64_t seed, Job &job, Log &log) {
  std::vector<TokenFile::Name> names;
  names.reserve(options.paths.size() + 1);
  for (const WeightedPath &path : options.paths)
    names.push_back({"data.path", path.path});
  if (options.validationPath)
    names.push_back({"data.validation", *options.validationPath});
  std::vector<Dataset::Source> training = openSources(names, format, job, log);

  std::vector<Dataset::Source> validation;
  for (size_t index = 0; index < options.paths.size(); ++index) {
    const WeightedPath &path = options.paths[index];
    training[index].weight = path.weight;
    if (options.validationShare)
      validation.push_back(holdOut(training[index], *options.validationShare, path.path));
  }
  if (options.validationPath) {
    validation.push_back(training.back());
    training.pop_back();
  }

  Data data{Dataset(std::move(training), format, options.shuffle, seed)};
  if (!validation.empty())
    data.validation.emplace(std::move(validation), format, options.shuffle, validationSeed);
  return data;
}

} // namespace lfc::runtime
