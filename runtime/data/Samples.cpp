#include "runtime/data/Samples.h"

#include "runtime/ranks/Agreement.h"

namespace lfc::runtime {

using schema::Objective;

void checkKind(const TokenFile::Name &name, Objective objective) {
  if (isFile(tokenFilesOf(name.prefix, objective).front() + ".idx"))
    return;
  for (auto [other, found] : {std::pair(Objective::Sft, "samples, for task=sft or distill"),
                              {Objective::Dpo, "pairs, for task=dpo or reward"},
                              {Objective::Grpo, "prompts, for task=grpo"},
                              {Objective::Pretrain, "plain tokens, for task=pretrain"}})
    if (isFile(tokenFilesOf(name.prefix, other).front() + ".idx"))
      throw InputError("{}: {} holds {}, but the task is {}; change either", name.key, name.prefix,
                       found, taskName(objective));
}

std::string sampleFile(const std::string &prefix, std::string_view key) {
  return fmt::format("{}_packed_{}_document", prefix, key);
}

std::vector<std::string> tokenFilesOf(const std::string &prefix, Objective objective) {
  if (objective == Objective::Pretrain)
    return {prefix};
  if (objective == Objective::Grpo)
    return {sampleFile(prefix, "prompt_ids"), sampleFile(prefix, "stop_ids"),
            sampleFile(prefix, "records")};
  if (takesPairs(objective))
    return {sampleFile(prefix, "chosen_input_ids"), sampleFile(prefix, "chosen_labels"),
            sampleFile(prefix, "rejected_input_ids"), sampleFile(prefix, "rejected_labels")};
  std::vector<std::string> files = {sampleFile(prefix, "input_ids"), sampleFile(prefix, "labels")};
  for (const char *key : {"attention_mask", "images"})
    if (std::string file = sampleFile(prefix, key); isFile(file + ".idx"))
      files.push_back(file);
  return files;
}

Samples::Samples(const TokenFile::Name &name, const SequenceFormat &format, TooLong tooLong,
                 Job &job, Log &log)
    : format(format) {
  // All ranks open the files that the first one finds.
  std::vector<uint64_t> present = listOnFirstRank(job, [&] {
    checkKind(name, format.objective);
    auto has = [&](const char *key) -> uint64_t {
      return format.objective == Objective::Sft && isFile(sampleFile(name.prefix, key) + ".idx");
    };
    return std::vector{has("attention_mask"), has("images")};
  });
  using enum TokenFile::Content;
  std::vector<std::string> prefixes = tokenFilesOf(name.prefix, format.objective);
  const size_t needed = 2 * sideCount(format.objective);
  std::vector<TokenFile::Name> names;
  names.reserve(needed + present.size());
  for (size_t file = 0; file < needed; ++file)
    names.push_back({name.key, prefixes[file], file % 2 == 1 ? Labels : Ids});
  if (present[0])
    names.push_back({name.key, sampleFile(name.prefix, "attention_mask"), Mask});
  if (present[1])
    names.push_back({name.key, sampleFile(name.prefix, "images"), Bytes});
  auto files = TokenFile::open(names, format.vocabulary, job, log);
  for (size_t file = 0; file < needed; file += 2)
    sides.push_back({files[file], files[file + 1], present[1] ? files.back() : nullptr});

  pieces = listOnFirstRank(job, [&] {
    return surveySamples(name, format, tooLong, sides, present[0] ? files[needed].get() : nullptr,
                         log);
  });
}

} // namespace lfc::runtime
