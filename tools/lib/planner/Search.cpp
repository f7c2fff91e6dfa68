// Tens of thousands of layouts are estimated, and a few dozen compiled, in rounds. Each round
// corrects the estimates by what the compiled ones came to.

#include "tools/lib/planner/Search.h"

#include "runtime/device/host/Machine.h"
#include "runtime/support/Error.h"
#include "tools/lib/planner/Estimate.h"
#include "tools/lib/planner/costs/Prediction.h"

#include <fmt/ranges.h>

#include <atomic>
#include <future>

namespace lfc::plan {
namespace {

constexpr size_t roundSize = 4, mostTrials = 32;
/// An estimate may be this much too high, in time and in activations.
constexpr double timeDoubt = 1.05, memoryDoubt = 1.1;
/// What seems to need nearly all memory often does not fit, and so must promise this much more.
constexpr double tightnessPenalty = 0.04;
/// Near-twins of what already fits would fill the list, and all share its estimate's error.
constexpr double twinPenalty = 0.03;

/// What was compiled, over what was estimated.
struct Ratio {
  double real = 0, estimated = 0;

  double value() const { return estimated > 0 ? real / estimated : 1; }
};

/// Shared by the layouts whose estimates are wrong alike.
struct Correction {
  Ratio time, activations;
};

struct Trial {
  Layout layout;
  Estimate estimate;
  /// Those of one family differ only in how they save memory, and follow one another.
  size_t family = 0;
  Correction *correction = nullptr;
  bool isSettled = false;

  double seconds() const { return correction->time.value() * estimate.seconds; }
  double bytes(double doubt = 1) const {
    return estimate.stateBytes + correction->activations.value() * estimate.activationBytes / doubt;
  }
};

struct Outcome {
  std::optional<Choice> choice;
  uint64_t neededBytes = 0, effort = 0;
  double stepSeconds = 0;
  std::string refusal;
};

Outcome compileLayout(const Layout &layout, const Problem &problem) try {
  CompileOptions options = problem.options;
  options.parallel = layout.parallel;
  options.microBatchSize = layout.microBatchSize;
  options.choosesMicroBatch = false;
  options.recompute = layout.recompute;
  Sketch sketch = sketchArtifact(options);
  const schema::Artifact &artifact = *schema::GetArtifact(sketch.artifact.data());
  costs::Prediction prediction = costs::predictStep(artifact, problem.cluster);
  Outcome outcome{.neededBytes = sketch.neededBytes,
                  .effort = sketch.effort,
                  .stepSeconds = prediction.stepSeconds()};
  if (sketch.neededBytes > options.memoryLimit.value_or(UINT64_MAX))
    return outcome;
  outcome.choice = {layout, artifact.recompute()->str(), 0, outcome.stepSeconds,
                    costs::assumptionsOf(artifact, problem.cluster, prediction)};
  for (const schema::Program *program : *artifact.programs())
    outcome.choice->peakBytes = std::max(outcome.choice->peakBytes, program->arena_bytes());
  return outcome;
} catch (const InputError &error) {
  return {.refusal = error.what()};
} catch (const RunError &error) {
  throw RunError("with {}: {}", fmt::join(overridesFor(layout), " "), error.what());
}

std::vector<Outcome> compileAll(const std::vector<Layout> &layouts, const Problem &problem) {
  std::vector<Outcome> outcomes(layouts.size());
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> workers;
  while (workers.size() < std::min<size_t>(layouts.size(), runtime::host::threadCount()))
    workers.push_back(std::async(std::launch::async, [&] {
      for (size_t own = next++; own < layouts.size(); own = next++)
        outcomes[own] = compileLayout(layouts[own], problem);
    }));
  for (std::future<void> &worker : workers)
    worker.get();
  return outcomes;
}

auto degreesOf(const Layout &layout) {
  const Parallelism &p = layout.parallel;
  return std::array{p.tp, p.pp, p.cp, p.ep};
}

class Search {
public:
  explicit Search(const Problem &problem)
      : problem(problem),
        limit(problem.options.memoryLimit ? double(*problem.options.memoryLimit) : INFINITY) {
    size_t families = 0;
    for (const Layout &layout : layoutsFor(problem)) {
      const Parallelism &p = layout.parallel;
      for (const Layout &option : memoryOptionsOf(layout, problem))
        trials.push_back(
            {option, estimate(option, problem), families,
             &corrections[{p.pp > 1 ? p.schedule : "", p.ep > 1, option.recompute == "none"}]});
      ++families;
    }
    findings.layouts = trials.size();
  }

  Findings runToFirst() {
    bool mayFit = std::ranges::any_of(
        trials, [&](const Trial &trial) { return trial.bytes(memoryDoubt) <= 1.05 * limit; });
    while (mayFit && fitted.empty() && findings.compiled < mostTrials / 4 && tryRound(1)) {
    }
    return fastest(1);
  }

  Findings run(size_t wanted) {
    while (findings.compiled < mostTrials &&
           findings.effort < effortLimit * (fitted.empty() ? 2 : 1) && tryRound(wanted)) {
    }
    if (!findings.leastBytes && !refusal.empty())
      throw InputError("{}", refusal);
    refine(wanted);
    return fastest(wanted);
  }

private:
  /// The findings so far.
  Findings fastest(size_t wanted) const {
    Findings found = findings;
    for (const auto &[number, choice] : fitted)
      found.choices.push_back(choice);
    std::ranges::sort(found.choices, {}, [](const Choice &choice) {
      return std::pair(choice.stepSeconds, choice.peakBytes);
    });
    found.choices.resize(std::min(wanted, found.choices.size()));
    return found;
  }

  std::vector<size_t> nextRound(size_t wanted) const {
    std::multiset<std::array<int64_t, 4>> twins;
    for (const auto &[number, choice] : fitted)
      twins.insert(degreesOf(choice.layout));
    std::multiset<const Correction *> kinds;
    auto time = [&](const Trial &trial) {
      size_t alike = twins.count(degreesOf(trial.layout)) + kinds.count(trial.correction);
      double tightness = std::max(0.0, 10 * trial.bytes() / limit - 9);
      return trial.bytes(memoryDoubt) <= limit
                 ? trial.seconds() *
                       (1 + twinPenalty * double(alike) + tightnessPenalty * tightness)
                 : INFINITY;
    };
    std::vector<size_t> round;
    auto take = [&](const auto &score, double most) {
      std::optional<size_t> best;
      for (size_t number = 0; number < trials.size(); ++number) {
        const Trial &trial = trials[number];
        auto isKin = [&](size_t taken) { return trials[taken].family == trial.family; };
        if (double own = trial.isSettled ? INFINITY : score(trial);
            own < most && std::ranges::none_of(round, isKin))
          std::tie(best, most) = std::pair(number, own);
      }
      if (best) {
        round.push_back(*best);
        twins.insert(degreesOf(trials[*best].layout));
        kinds.insert(trials[*best].correction);
      }
      return best.has_value();
    };
    // The estimated time that a layout must beat to be listed.
    double bar =
        fitted.size() < wanted ? INFINITY : timeDoubt * fastest(wanted).choices.back().stepSeconds;
    while (round.size() < roundSize && take(time, bar)) {
    }
    // Only a compile may say that nothing fits, so the leanest is tried however it looks.
    auto bytes = [&](const Trial &trial) { return trial.bytes(); };
    if (round.empty() && findings.compiled == 0)
      take(bytes, INFINITY);
    while (round.size() < roundSize && fitted.empty() && take(bytes, 1.3 * limit)) {
    }
    return round;
  }

  bool tryRound(size_t wanted) {
    std::vector<size_t> round = nextRound(wanted);
    std::vector<Layout> layouts;
    layouts.reserve(round.size());
    for (size_t number : round)
      layouts.push_back(trials[number].layout);
    std::vector<Outcome> outcomes = compileAll(layouts, problem);
    for (size_t place = 0; place < round.size(); ++place)
      learn(round[place], outcomes[place]);
    return !round.empty();
  }

  void learn(size_t number, Outcome &outcome) {
    ++findings.compiled;
    findings.effort += outcome.effort;
    const Trial &trial = trials[number];
    // After one that fits the leaner are pointless, and before one that does not the fuller.
    for (size_t other = 0; other < trials.size(); ++other)
      if (trials[other].family == trial.family)
        trials[other].isSettled |=
            !outcome.refusal.empty() || (outcome.choice ? other >= number : other <= number);
    if (!outcome.refusal.empty()) {
      refusal = refusal.empty() ? outcome.refusal : refusal;
      return;
    }
    findings.leastBytes = std::min(outcome.neededBytes, findings.leastBytes.value_or(UINT64_MAX));
    auto &[time, activations] = *trial.correction;
    time.real += outcome.stepSeconds;
    time.estimated += trial.estimate.seconds;
    activations.real +=
        std::max(static_cast<double>(outcome.neededBytes) - trial.estimate.stateBytes,
                 trial.estimate.activationBytes / 2);
    activations.estimated += trial.estimate.activationBytes;
    if (!outcome.choice)
      return;
    std::erase_if(fitted, [&](auto &each) { return trials[each.first].family == trial.family; });
    fitted.emplace(number, std::move(*outcome.choice));
  }

  /// Lets the compiler choose layer by layer, for the two that stand to be fastest then. That takes
  /// several plans each, and so is not done for all.
  void refine(size_t wanted) {
    if (problem.pins("recompute") && problem.options.recompute != "auto")
      return;
    std::vector<std::pair<double, size_t>> hopes;
    hopes.reserve(fitted.size());
    for (const auto &[number, choice] : fitted) {
      double seconds = choice.stepSeconds;
      if (choice.layout.recompute != "none") {
        const Trial &lean = trials[number], &fuller = trials[number - 1];
        double share = (limit - lean.bytes()) / std::max(1.0, fuller.bytes() - lean.bytes());
        seconds *= std::lerp(1.0, fuller.estimate.seconds / lean.estimate.seconds,
                             std::clamp(share, 0.0, 1.0));
      }
      hopes.emplace_back(seconds, number);
    }
    std::ranges::sort(hopes);
    hopes.resize(std::min({hopes.size(), wanted, size_t{2}}));
    std::erase_if(hopes, [&](auto hope) { return trials[hope.second].layout.recompute == "none"; });
    std::vector<Layout> layouts;
    layouts.reserve(hopes.size());
    for (auto [seconds, number] : hopes)
      layouts.emplace_back(trials[number].layout).recompute = "auto";
    std::vector<Outcome> outcomes = compileAll(layouts, problem);
    for (size_t place = 0; place < hopes.size(); ++place)
      if (std::optional<Choice> &finer = outcomes[place].choice;
          finer && finer->stepSeconds < fitted.at(hopes[place].second).stepSeconds)
        fitted.at(hopes[place].second) = std::move(*finer);
  }

  const Problem &problem;
  double limit;
  std::vector<Trial> trials;
  /// By schedule, whether experts are sharded, and whether all activations are saved.
  std::map<std::tuple<std::string, bool, bool>, Correction> corrections;
  /// By trial, at most one of each family.
  std::map<size_t, Choice> fitted;
  Findings findings;
  std::string refusal;
};

} // namespace

Findings search(const Problem &problem, size_t wanted) { return Search(problem).run(wanted); }

Findings findAny(const Problem &problem) { return Search(problem).runToFirst(); }

} // namespace lfc::plan
