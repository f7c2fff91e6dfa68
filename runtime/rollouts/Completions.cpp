#include "runtime/rollouts/Completions.h"

#include <numeric>

namespace lfc::runtime {

void Completions::sample(const Batch &prompts, CachedSequences &sequences,
                         const CachedSequences::Drawing &drawing, uint64_t firstNumber) {
  const schema::Rollouts &settings = *artifact.rollouts();
  all.clear();
  for (uint64_t number = 0; number < prompts.sequences; ++number) {
    Dataset::Place place = prompts.data->locate(prompts.position + number);
    auto prompt = std::make_shared<const Prompt>(
        dynamic_cast<const Prompts &>(*place.set).at(place.sequence));
    all.insert(all.end(), settings.generations(), {prompt, prompt->tokens});
  }

  // Each replica begins with a run of neighbours, which share their prompts.
  const size_t perReplica = sequences.size() / sequences.replicas();
  const size_t even = (all.size() + sequences.replicas() - 1) / sequences.replicas();
  std::vector<Completion *> running(sequences.size());
  std::vector<Feed> feeds(sequences.size());
  sequences.clear();
  for (size_t begun = 0, ended = 0; ended < all.size();) {
    for (size_t sequence = 0; sequence < running.size(); ++sequence) {
      Completion *&own = running[sequence];
      if (!own && begun < all.size() && sequence % perReplica < even)
        own = &all[begun++];
      feeds[sequence] = {};
      if (own)
        feeds[sequence] = {
            .inputs = own->tokens,
            .draw = static_cast<int32_t>(
                ((firstNumber + (own - all.data())) * artifact.seq_length() + own->size()) &
                INT32_MAX),
            .goesOn = own->size() > 0};
    }
    const std::vector<CachedSequences::Result> results = sequences.advance(feeds, drawing);
    for (size_t sequence = 0; sequence < running.size(); ++sequence) {
      Completion *&own = running[sequence];
      if (!own)
        continue;
      own->tokens.push_back(results[sequence].token);
      own->logProbabilities.push_back(results[sequence].logProbability);
      own->entropy += results[sequence].entropy;
      if (own->hasStopped() || own->size() == settings.max_tokens())
        own = nullptr, ++ended;
    }
  }
}

Batch Completions::choose(const Dataset &data) {
  const schema::Rollouts &settings = *artifact.rollouts();
  Batch batch{&data};
  chosen.clear();
  for (size_t first = 0; first < all.size(); first += settings.generations()) {
    std::span group = std::span(all).subspan(first, settings.generations());
    // With no gradient, momentum and weight decay still need a step, and so one group.
    const bool isIdle = settings.skips_ties() &&
                        std::ranges::none_of(group, &Completion::advantage) &&
                        (!chosen.empty() || first + group.size() < all.size());
    for (const Completion &each : group)
      if (isIdle)
        batch.idleTargets += each.size();
      else
        chosen.push_back(&each);
  }
  batch.sequences = chosen.size();
  batch.idleSequences = all.size() - chosen.size();
  return batch;
}

void Completions::read(uint64_t number, Sequence &sequence) const {
  const Completion &completion = *chosen[number];
  auto [tokens, targets] = sequence.append(0, completion.tokens.size() - 1);
  const size_t first = tokens.size() - completion.size();
  std::copy_n(completion.tokens.begin(), tokens.size(), tokens.begin());
  std::ranges::copy(completion.own(), &targets[first]);
  std::ranges::copy(completion.logProbabilities, &sequence.sampledLogProbabilities[first]);
  std::fill_n(&sequence.advantages[first], completion.size(), completion.advantage);
}

SequenceSize Completions::sizeOf(uint64_t number) const {
  return SequenceSize::ofSample(chosen[number]->tokens.size() - 1, chosen[number]->size());
}

// A prompt's last token has a target, which is each completion's own.
uint64_t Completions::sharedTokens(uint64_t number) const {
  return number % artifact.rollouts()->generations() == 0
             ? 0
             : chosen[number]->tokens.size() - chosen[number]->size() - 1;
}

} // namespace lfc::runtime
