#include "tools/lib/conformance/staging/Checks.h"

#include "runtime/data/Permutation.h"
#include "runtime/data/Samples.h"

#include <nlohmann/json.hpp>

#include <cmath>

namespace lfc::conformance {
namespace {

using Tokens = std::vector<int32_t>;

class Draws {
public:
  double uniform() { return static_cast<double>(runtime::splitMix(1, count++) >> 11) * 0x1p-53; }

  /// `start`, and further tokens up to that length.
  Tokens tokens(size_t length, Tokens start = {}) {
    while (start.size() < length)
      start.push_back(static_cast<int32_t>(uniform() * vocabulary));
    return start;
  }

private:
  uint64_t count = 0;
};

template <typename Number>
void append(std::string &bytes, Number value) {
  bytes.append(reinterpret_cast<const char *>(&value), sizeof value);
}

/// A Megatron pair of i32, in which each sequence is a document.
void writeTokenFile(const std::string &prefix, const std::vector<Tokens> &sequences) {
  constexpr uint8_t i32 = 4;
  std::string header("MMIDIDX\0\0", 9), lengths, starts, boundaries, tokens;
  append<uint64_t>(header, 1);
  append(header, i32);
  append<uint64_t>(header, sequences.size());
  append<uint64_t>(header, sequences.size() + 1);
  append<uint64_t>(boundaries, 0);
  for (uint64_t done = 0; const Tokens &sequence : sequences) {
    append(lengths, static_cast<int32_t>(sequence.size()));
    append<uint64_t>(starts, tokens.size());
    append(boundaries, ++done);
    for (int32_t token : sequence)
      append(tokens, token);
  }
  writeFile(prefix + ".idx", header + lengths + starts + boundaries);
  writeFile(prefix + ".bin", tokens);
}

/// `side` begins the files' keys. A sample's prompt does not count.
void writeSamples(const std::string &prefix, const std::string &side, std::vector<Tokens> samples,
                  const std::vector<size_t> &promptLengths) {
  writeTokenFile(runtime::sampleFile(prefix, side + "input_ids"), samples);
  for (size_t index = 0; index < samples.size(); ++index)
    std::fill_n(samples[index].begin(), promptLengths[index], -100);
  writeTokenFile(runtime::sampleFile(prefix, side + "labels"), samples);
}

void writeUnevenSamples(const std::string &prefix, Draws &draws) {
  std::vector<Tokens> samples;
  std::vector<size_t> promptLengths;
  for (size_t length : {65, 2, 161, 17, 40, 3, 9, 130, 2, 33, 64, 5}) {
    samples.push_back(draws.tokens(length));
    promptLengths.push_back(length / 3);
  }
  writeSamples(prefix, "", samples, promptLengths);
}

void writePairs(const std::string &prefix, Draws &draws) {
  const std::vector<size_t> prompts = {30, 1, 64, 7, 12, 45};
  const std::array<size_t, 6> chosenLengths = {97, 9, 65, 40, 14, 60};
  const std::array<size_t, 6> rejectedLengths = {41, 3, 80, 40, 50, 47};
  std::vector<Tokens> chosen, rejected;
  for (size_t pair = 0; pair < prompts.size(); ++pair) {
    Tokens prompt = draws.tokens(prompts[pair]);
    chosen.push_back(draws.tokens(chosenLengths[pair], prompt));
    rejected.push_back(draws.tokens(rejectedLengths[pair], prompt));
  }
  writeSamples(prefix, "chosen_", chosen, prompts);
  writeSamples(prefix, "rejected_", rejected, prompts);
}

Tokens fewTokens(Draws &draws) {
  constexpr int runLength = 3 * sequenceLength, distinct = 20, shift = 4;
  // For the ids from here on, the router of experts-uneven puts its second choice ahead of its
  // third by at least 4% of its scores' deviation, which is ten times what bf16 moves them.
  constexpr int first = 152;
  Tokens tokens;
  for (int at = 0; at <= 4 * runLength; ++at)
    tokens.push_back(first + at / runLength * shift +
                     static_cast<int32_t>(distinct * std::pow(draws.uniform(), 5)));
  return tokens;
}

} // namespace

std::string writeData(Data data, const fs::path &folder) {
  if (data == Data::Random)
    return "random";
  constexpr const char *name = "data";
  Draws draws;
  if (data == Data::Samples)
    writeUnevenSamples(folder / name, draws);
  else if (data == Data::Pairs)
    writePairs(folder / name, draws);
  else
    writeTokenFile(folder / name, {data == Data::FewTokens ? fewTokens(draws)
                                                           : draws.tokens(2 * sequenceLength + 1)});
  return name;
}

std::string servedRequests() {
  Draws draws;
  std::vector<Tokens> sequences = {draws.tokens(300), draws.tokens(2), draws.tokens(70)};
  std::string lines = nlohmann::json{{"score", sequences}, {"from", {1, 1, 20}}}.dump() + "\n";
  const Tokens choices = draws.tokens(100);
  auto askForNext = [&] {
    std::vector<size_t> lengths;
    std::ranges::transform(sequences, std::back_inserter(lengths), std::ranges::size);
    nlohmann::json request = {{"score", sequences}, {"from", lengths}};
    request["choices"] = std::vector(sequences.size(), choices);
    lines += request.dump() + "\n";
  };
  // What the cache holds past a shared start is stale.
  sequences[0].resize(10);
  sequences = {draws.tokens(270, sequences[0]), draws.tokens(63), draws.tokens(1)};
  askForNext();
  for (size_t left : {3, 3, 2, 1}) {
    sequences.resize(left);
    for (Tokens &sequence : sequences)
      sequence = draws.tokens(sequence.size() + 1, sequence);
    askForNext();
  }
  return lines;
}

} // namespace lfc::conformance
