#include "runtime/data/Prompts.h"

#include "runtime/data/Samples.h"
#include "runtime/ranks/Agreement.h"
#include "runtime/support/Hash.h"

namespace lfc::runtime {
namespace {

std::vector<uint64_t> surveyPrompts(const TokenFile::Name &name, const TokenFile &ids,
                                    const SequenceFormat &format, TooLong tooLong, Log &log) {
  std::vector<uint64_t> kept, tooLongOnes;
  uint64_t most = 0;
  for (uint64_t number = 0; number < ids.sequenceCount(); ++number) {
    uint64_t count = ids.sequence(number).count;
    if (count == 0)
      throw InputError("{}: prompt {} of {} has no token; prepare the data again", name.key,
                       number + 1, name.prefix);
    most = std::max(most, count);
    if (count > format.longestPrompt)
      tooLongOnes.push_back(number);
    if (count <= format.longestPrompt || tooLong == TooLong::Cut)
      kept.push_back(number);
  }
  if (!tooLongOnes.empty() && (tooLong == TooLong::Error || kept.empty()))
    throw InputError("{}: beside max_tokens, seq_length {} leaves room for {} tokens, which is too "
                     "few for {} of {} prompts, such as prompt {}; set seq_length={}, lower "
                     "max_tokens, or set data.too_long to {}cut",
                     name.key, format.seqLength, format.longestPrompt, tooLongOnes.size(),
                     ids.sequenceCount(), tooLongOnes.front() + 1,
                     format.seqLength + most - format.longestPrompt,
                     tooLongOnes.size() == ids.sequenceCount() ? "" : "drop or ");
  if (kept.empty())
    throw InputError("{}: {} has no prompts; prepare the data again", name.key, name.prefix);
  if (!tooLongOnes.empty())
    log.note("{}: {} prompts have over {} tokens, and {}", name.key, tooLongOnes.size(),
             format.longestPrompt, tooLong == TooLong::Cut ? "lose their starts" : "are dropped");
  return kept;
}

} // namespace

Prompts::Prompts(const TokenFile::Name &name, const SequenceFormat &format, TooLong tooLong,
                 Job &job, Log &log)
    : longest(format.longestPrompt) {
  onFirstRank(job, [&] { checkKind(name, format.objective); });
  using enum TokenFile::Content;
  const std::vector<std::string> prefixes = tokenFilesOf(name.prefix, format.objective);
  const std::vector<TokenFile::Name> names = {{name.key, prefixes[0], Ids},
                                              {name.key, prefixes[1], Labels},
                                              {name.key, prefixes[2], Bytes}};
  auto files = TokenFile::open(names, format.vocabulary, job, log);
  std::tie(ids, stops, records) = std::tuple(files[0], files[1], files[2]);
  kept = listOnFirstRank(job, [&] {
    if (stops->sequenceCount() != ids->sequenceCount() ||
        records->sequenceCount() != ids->sequenceCount())
      throw InputError("{}: the files of {} do not have the same prompts; copy or prepare the data "
                       "again",
                       name.key, name.prefix);
    return surveyPrompts(name, *ids, format, tooLong, log);
  });
  uint64_t hash = hashBytes(std::as_bytes(std::span(kept)), 0);
  for (const auto &file : files) {
    uint64_t own = file->fingerprint();
    hash = hashBytes(std::as_bytes(std::span(&own, 1)), hash);
  }
  text = fmt::format("{} prompts ({:016x})", kept.size(), hash);
}

TokenFile::Run Prompts::tokensOf(uint64_t number) const {
  auto [first, count] = ids->sequence(kept[number]);
  return count > longest ? TokenFile::Run{first + count - longest, longest}
                         : TokenFile::Run{first, count};
}

Prompt Prompts::at(uint64_t number) const {
  const TokenFile::Run own = tokensOf(number), ends = stops->sequence(kept[number]);
  std::span record = records->bytesOf(records->sequence(kept[number]));
  return {ids->tokensAt(own.first, own.count),
          stops->tokensAt(ends.first, ends.count),
          {reinterpret_cast<const char *>(record.data()), record.size()}};
}

void Prompts::read(uint64_t number, Sequence &sequence) const {
  const TokenFile::Run own = tokensOf(number);
  ids->read(own.first, sequence.append(0, own.count).tokens);
}

SequenceSize Prompts::sizeOf(uint64_t number) const {
  return SequenceSize::ofSample(tokensOf(number).count, 0);
}

void Prompts::checkUnchanged() const {
  for (const auto &file : {ids, stops, records})
    file->checkUnchanged();
}

} // namespace lfc::runtime
