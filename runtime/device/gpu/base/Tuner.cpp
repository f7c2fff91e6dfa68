#include "runtime/device/gpu/base/Tuner.h"

#include "runtime/device/gpu/base/Stopwatch.h"
#include "runtime/support/Cache.h"

#include <fstream>
#include <random>
#include <set>
#include <sstream>
#include <utility>

namespace lfc::runtime::gpu {
namespace {

/// A GPU multiplies zeros faster than real numbers, as they draw less power. These words are
/// modest numbers whether they are read as bf16, in pairs as f32, or in halves as FP8.
void fillWithNumbers(Gpu &gpu) {
  std::vector<uint16_t> words(1 << 19);
  std::mt19937 random(1); // NOLINT(bugprone-random-generator-seed)
  for (uint16_t &word : words)
    word = (random() & 0x83F7) | 0x3C00;
  gpu.fill(0, gpu.arenaBytes, std::as_bytes(std::span(words)));
}

std::optional<size_t> recall(const std::string &name) try {
  size_t choice = 0;
  return std::ifstream(cacheFolder("tuning") / name) >> choice ? std::optional(choice)
                                                               : std::nullopt;
} catch (const InputError &) {
  return std::nullopt; // `remember` warns of it
}

void remember(const std::map<std::string, size_t> &choices) try {
  for (const auto &[name, choice] : choices)
    publishFile(cacheFolder("tuning") / name, fmt::format("{}\n", choice));
} catch (const std::exception &error) {
  fmt::print(stderr, "warning: the next run will time the libraries' algorithms again: {}\n",
             error.what());
}

/// Where several lines name one problem, the first counts.
std::map<std::string, size_t> choicesIn(const std::string &proposals, bool onlyTimed) {
  std::map<std::string, size_t> choices;
  std::istringstream lines(proposals);
  std::string name;
  bool isTimed = false;
  std::set<std::string> seen;
  for (size_t choice = 0; lines >> name >> choice >> isTimed;)
    if (seen.insert(name).second && (isTimed || !onlyTimed))
      choices[name] = choice;
  return choices;
}

} // namespace

void Tuner::add(std::string_view library, const PlanKey &problem, Candidates candidates) {
  CacheKey key;
  key.add(gpu.info.name);
  key.add(library);
  for (uint64_t field : problem)
    key.add(std::to_string(field));
  if (candidates.count > 1)
    problems.emplace(key.name(), std::move(candidates));
}

size_t Tuner::fastestOf(const Candidates &candidates) const {
  candidates.choose(0);
  size_t fastest = 0;
  double least = secondsFor(gpu, candidates.run);
  for (size_t index = 1; index < candidates.count; ++index) {
    try {
      if (!candidates.choose(index))
        continue;
      if (double seconds = secondsFor(gpu, candidates.run); seconds * leastGain < least)
        fastest = index, least = seconds;
    } catch (const RunError &) {
      gpu.finish(); // a library may offer what it then refuses; a fault of the GPU's is thrown
                    // again
    }
  }
  // The first was timed while the GPU's clock may still have been rising.
  candidates.choose(0);
  return fastest != 0 && least * leastGain < secondsFor(gpu, candidates.run) ? fastest : 0;
}

std::string Tuner::propose() const {
  std::string lines;
  bool isFilled = false;
  for (const auto &[name, candidates] : problems) {
    std::optional<size_t> known = recall(name);
    if (!known && !std::exchange(isFilled, true))
      fillWithNumbers(gpu);
    lines += fmt::format("{} {} {:d}\n", name, known ? *known : fastestOf(candidates), !known);
  }
  return lines;
}

void Tuner::settle(Job &job, int pipelineRanks) {
  std::string proposals;
  together(job, [&] {
    if (job.rank() % (job.size() / pipelineRanks) == 0)
      gpu.explainShortage([&] { proposals = propose(); });
  });
  proposals = broadcast(job, collect(job, proposals));
  if (job.rank() == 0)
    remember(choicesIn(proposals, /*onlyTimed=*/true));
  std::map<std::string, size_t> choices = choicesIn(proposals, /*onlyTimed=*/false);
  together(job, [&] {
    for (const auto &[name, candidates] : problems)
      if (choices[name] >= candidates.count || !candidates.choose(choices[name]))
        candidates.choose(0);
  });
}

void Tuner::forEachChoice(const std::function<void(size_t)> &use) const {
  size_t most = 1;
  for (const auto &[name, candidates] : problems)
    most = std::max(most, candidates.count);
  for (size_t index = 0; index < most; ++index) {
    bool isUsed = index == 0;
    for (const auto &[name, candidates] : problems)
      if (index < candidates.count && candidates.choose(index))
        isUsed = true;
      else
        candidates.choose(0);
    if (isUsed)
      use(index);
  }
}

} // namespace lfc::runtime::gpu
