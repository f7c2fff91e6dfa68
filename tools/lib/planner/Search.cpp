// Of tens of thousands of layouts, a local search estimates some hundred from excerpts of the
// model. The most promising of those are compiled whole.

#include "tools/lib/planner/Search.h"

#include "runtime/support/Error.h"
#include "tools/lib/planner/Extrapolation.h"

#include <fmt/ranges.h>

#include <future>

namespace lfc::plan {
namespace {

constexpr size_t roundSize = 4, mostCompiled = 32;
/// An estimate may be this much too high, in time and in memory.
constexpr double timeDoubt = 1.02, memoryDoubt = 1.02;
/// What a layout scores for each `memory_limit` that it needs, if that is more than one.
constexpr double unfitSeconds = 1e12;

/// Calls `work` for each of a round's items, side by side.
void forEach(const auto &round, const auto &work) {
  std::vector<std::future<void>> workers;
  std::ranges::transform(round, std::back_inserter(workers),
                         [&](auto item) { return std::async(std::launch::async, work, item); });
  for (std::future<void> &worker : workers)
    worker.get();
}

/// Returns why the compiler refuses a layout in `work`; empty if it does not.
std::string refusalOf(const Layout &layout, const auto &work) try {
  work();
  return "";
} catch (const InputError &error) {
  return error.what();
} catch (const RunError &error) {
  throw RunError("with {}: {}", fmt::join(overridesFor(layout), " "), error.what());
}

struct Outcome {
  std::optional<Choice> choice;
  uint64_t neededBytes = 0, effort = 0;
  std::string refusal;
};

Outcome compileLayout(const Layout &layout, const Problem &problem) {
  Outcome outcome;
  outcome.refusal = refusalOf(layout, [&] {
    Sketch sketch = sketchArtifact(problem.optionsFor(layout));
    outcome = {.neededBytes = sketch.neededBytes, .effort = sketch.effort};
    if (sketch.neededBytes > problem.options.memoryLimit.value_or(UINT64_MAX))
      return;
    const schema::Artifact &artifact = *schema::GetArtifact(sketch.artifact.data());
    costs::Prediction prediction = costs::predictStep(artifact, problem.cluster);
    outcome.choice = {layout, artifact.recompute()->str(), 0, prediction.stepSeconds(),
                      costs::assumptionsOf(artifact, problem.cluster, prediction)};
    for (const schema::Program *program : *artifact.programs())
      outcome.choice->peakBytes = std::max(outcome.choice->peakBytes, program->arena_bytes());
  });
  return outcome;
}

/// Where a layout lies among the others. To double a degree, the micro-batch's size or their count,
/// or to change another key, is one step away, with whatever must halve for it.
using Position = std::array<double, 11>;

Position positionOf(const Layout &layout, const Problem &problem) {
  const Parallelism &p = layout.parallel;
  auto half = [](int64_t count) { return std::log2(count) / 2; };
  return {half(p.tp),
          half(p.cp),
          half(p.pp),
          half(layout.microBatchSize),
          half(std::max<int64_t>(1, problem.microBatchesOf(layout))),
          std::log2(p.ep),
          p.zero == 1 ? 0.5 : 0,
          p.zero == 2 ? 0.5 : 0,
          p.zero == 3 ? 0.5 : 0,
          p.cp > 1 && p.cpMode == "ring" ? 1.0 : 0,
          defersWeightGradients(p) ? 1.0 : 0};
}

double distance(const Position &from, const Position &to) {
  return std::transform_reduce(from.begin(), from.end(), to.begin(), 0.0, std::plus(),
                               [](double a, double b) { return std::abs(a - b); });
}

/// FSDP alone; and a pipeline of hosts, each of which shares its layers or their experts, with four
/// micro-batches for each stage. A search starts at the nearest layout that works.
std::array<Layout, 2> startsFor(const Problem &problem) {
  int64_t devices = problem.devices, host = std::min<int64_t>(devices, 8);
  Parallelism p{
      .tp = problem.model.experts > 0 ? 1 : host, .schedule = "zero-bubble", .cpMode = "ulysses"};
  p.ep = host / p.tp;
  p.cp = std::max<int64_t>(1, 4 * devices / p.tp / problem.options.globalBatchSize);
  p.pp = std::max<int64_t>(1, std::lround(std::sqrt(devices / host / p.cp)));
  p.dp = std::max<int64_t>(1, devices / p.ranks());
  return {Layout{{.dp = devices, .zero = 3}}, Layout{p}};
}

/// A layout, with its ways to save memory.
struct Trial {
  std::vector<Layout> options;
  /// Of the first few options.
  std::vector<Estimate> estimates;
  /// The first that may fit, or else the last.
  size_t option = 0;
  Outcome outcome;
  bool isSettled = false;
};

/// The layouts at one position, which differ in their schedules and share their excerpts.
struct Place {
  Position position;
  std::vector<Trial> trials;
  uint64_t effort = 0;
  std::string refusal;
};

struct Candidate {
  double score;
  Place *place;
  Trial *trial;
};

class Search {
public:
  Search(const Problem &problem, size_t wanted, bool takesAny)
      : problem(problem), wanted(wanted), takesAny(takesAny) {
    std::map<Position, size_t> numbers;
    for (const Layout &layout : layoutsFor(problem)) {
      auto [found, isNew] = numbers.try_emplace(positionOf(layout, problem), places.size());
      if (isNew)
        places.push_back({found->first});
      std::vector<Layout> options = memoryOptionsOf(layout, problem);
      findings.layouts += options.size();
      places[found->second].trials.push_back({takesAny ? std::vector{options.back()} : options});
    }
  }

  Findings run() {
    for (const Layout &start : startsFor(problem))
      if (!takesAny || bar() > unfitSeconds)
        climbFrom(positionOf(start, problem), takesAny ? 1 : 2);
    do { // each round corrects the estimates, after which another place may be the best
      if (std::vector<Candidate> all = ranking(); !all.empty() && !takesAny)
        climbFrom(all.front().place->position, 6);
    } while (compileRound() && findings.compiled < mostCompiled &&
             wholeEffort < effortLimit * (fitted.empty() ? 2 : 1));
    if (!takesAny && !findings.leastBytes && !refusal.empty())
      throw InputError("{}", refusal);
    refine();
    for (const Trial *trial : fitted)
      findings.choices.push_back(*trial->outcome.choice);
    std::ranges::sort(findings.choices, {}, [](const Choice &choice) {
      return std::pair(choice.stepSeconds, choice.peakBytes);
    });
    findings.choices.resize(std::min(wanted, findings.choices.size()));
    return findings;
  }

private:
  bool choosesRecompute() const {
    return !takesAny && (!problem.pins("recompute") || problem.options.recompute == "auto");
  }

  /// The whole compiles' time over their estimates, for its schedule. An extrapolation does not see
  /// a transfer wait for its receiver, which costs some schedules more than others. Nor does it
  /// see sampling, which goes by how the weights are cut.
  double correctionOf(const Trial &trial) const {
    auto kindOf = [&](const Parallelism &p) {
      if (problem.options.objective.samples())
        return fmt::format("{} {} {}", p.tp, p.ep, p.zero == 3);
      return p.pp > 1 ? p.schedule : "";
    };
    double real = 0, estimated = 0;
    for (const Trial *other : fitted)
      if (kindOf(other->options[0].parallel) == kindOf(trial.options[0].parallel)) {
        real += other->outcome.choice->stepSeconds;
        estimated += other->estimates[other->option].seconds;
      }
    return estimated > 0 ? real / estimated : 1;
  }

  /// The time that it stands to take once the compiler chooses what to recompute layer by layer.
  double scoreOf(const Trial &trial) const {
    if (trial.option >= trial.estimates.size() || !trial.outcome.refusal.empty())
      return INFINITY;
    const std::optional<Choice> &choice = trial.outcome.choice;
    Estimate lean = trial.estimates[trial.option];
    if (!choice && lean.bytes > memoryDoubt * limit)
      return unfitSeconds * lean.bytes / limit;
    double seconds = choice ? choice->stepSeconds : lean.seconds * correctionOf(trial);
    if (!choosesRecompute() || trial.options[trial.option].recompute == "none")
      return seconds;
    Estimate fuller = trial.estimates[trial.option - 1];
    double room = limit - (choice ? double(trial.outcome.neededBytes) : lean.bytes);
    double share = std::clamp(room / std::max(1.0, fuller.bytes - lean.bytes), 0.0, 1.0);
    return seconds * std::lerp(1.0, fuller.seconds / lean.seconds, share);
  }

  /// Estimates further ways to save memory while a layout needs one, and may still beat `bar`.
  void visit(Place &place, double bar) const {
    auto isOpen = [&](const Trial &trial) {
      if (trial.isSettled || trial.option != trial.estimates.size())
        return false;
      return trial.option == 0 || bar > unfitSeconds ||
             (trial.estimates.back().seconds < bar && trial.estimates.back().stateBytes < limit);
    };
    while (place.refusal.empty() && std::ranges::any_of(place.trials, isOpen)) {
      const Trial &first = place.trials.front();
      size_t next = first.estimates.size();
      place.refusal = refusalOf(first.options[next], [&] {
        Extrapolation excerpt(first.options[next], problem);
        for (Trial &trial : place.trials) {
          Estimate estimate = trial.estimates.emplace_back(excerpt.estimate(trial.options[next]));
          if (trial.option == next && next + 1 < trial.options.size() &&
              estimate.bytes > memoryDoubt * limit)
            ++trial.option;
        }
        place.effort += excerpt.effort;
      });
    }
  }

  void account(uint64_t effort, const std::string &refused) {
    findings.effort += effort;
    refusal = refusal.empty() ? refused : refusal;
  }

  /// All that have a score, the best first.
  std::vector<Candidate> ranking() {
    std::vector<Candidate> all;
    for (Place &place : places)
      for (Trial &trial : place.trials)
        if (double score = scoreOf(trial); score < INFINITY)
          all.push_back({score, &place, &trial});
    std::ranges::sort(all, {}, &Candidate::score);
    return all;
  }

  /// The score that a layout must beat to be listed.
  double bar() {
    std::vector<Candidate> all = ranking();
    return all.size() < wanted ? INFINITY : timeDoubt * all[wanted - 1].score;
  }

  /// Visits the places nearest to the best so far, until `patience` rounds in a row have found no
  /// better. Of equally near ones, those go first that continue the last move.
  void climbFrom(Position best, size_t patience) {
    Position before = best;
    double score = INFINITY;
    std::vector<Place *> open;
    open.reserve(places.size());
    for (Place &place : places)
      open.push_back(&place);
    uint64_t budget = findings.effort + effortLimit / 4;
    for (size_t inVain = 0; inVain < patience && !open.empty() && findings.effort < budget &&
                            !(takesAny && score < unfitSeconds);) {
      auto end = open.begin() + std::min(roundSize, open.size());
      std::ranges::partial_sort(open, end, {}, [&](const Place *place) {
        return std::pair(distance(place->position, best) - distance(place->position, before) / 8,
                         place);
      });
      std::vector<Place *> round(open.begin(), end);
      open.erase(open.begin(), end);
      forEach(round, [this, most = bar()](Place *place) { visit(*place, most); });
      ++inVain;
      Position from = best;
      for (Place *place : round) {
        account(std::exchange(place->effort, 0), place->refusal);
        for (const Trial &trial : place->trials)
          if (double own = scoreOf(trial); own < score) {
            inVain = own < 0.998 * score ? 0 : inVain;
            std::tie(score, best, before) = std::tuple(own, place->position, from);
          }
      }
    }
  }

  /// Two at a time, since each takes seconds and corrects the others' estimates.
  bool compileRound() {
    double most = std::min(bar(), (fitted.empty() ? 1.2 : 1) * unfitSeconds);
    // Only a whole compile may say that nothing fits, so the leanest is tried however it looks.
    if (!takesAny && !findings.leastBytes)
      most = INFINITY;
    std::vector<Candidate> round = ranking();
    std::erase_if(round,
                  [&](Candidate each) { return each.trial->isSettled || each.score > most; });
    round.resize(std::min<size_t>(round.size(), takesAny && !fitted.empty() ? 0 : 2));
    forEach(round, [&](Candidate each) {
      each.trial->outcome = compileLayout(each.trial->options[each.trial->option], problem);
    });
    for (Candidate each : round)
      learn(*each.place, *each.trial);
    return !round.empty();
  }

  void learn(Place &place, Trial &trial) {
    const Outcome &outcome = trial.outcome;
    ++findings.compiled;
    wholeEffort += outcome.effort;
    account(outcome.effort, outcome.refusal);
    if (outcome.refusal.empty())
      findings.leastBytes = std::min(outcome.neededBytes, findings.leastBytes.value_or(UINT64_MAX));
    if (outcome.choice)
      fitted.push_back(&trial);
    trial.isSettled =
        outcome.choice || !outcome.refusal.empty() || ++trial.option == trial.options.size();
    if (!trial.isSettled)
      visit(place, INFINITY);
  }

  /// Lets the compiler choose layer by layer, for the two that stand to be fastest then. That takes
  /// several plans each, and so is not done for all.
  void refine() {
    std::ranges::sort(fitted, {}, [&](const Trial *trial) { return scoreOf(*trial); });
    std::vector<Trial *> round = fitted;
    round.resize(choosesRecompute() ? std::min(round.size(), size_t{2}) : 0);
    forEach(round, [&](Trial *trial) {
      std::optional<Choice> &choice = trial->outcome.choice;
      Layout layout = choice->layout;
      if (std::exchange(layout.recompute, "auto") == "none")
        return;
      if (std::optional<Choice> finer = compileLayout(layout, problem).choice;
          finer && finer->stepSeconds < choice->stepSeconds)
        choice = std::move(finer);
    });
  }

  const Problem &problem;
  size_t wanted;
  bool takesAny;
  double limit = problem.options.memoryLimit ? double(*problem.options.memoryLimit) : INFINITY;
  std::vector<Place> places;
  std::vector<Trial *> fitted;
  Findings findings;
  uint64_t wholeEffort = 0;
  std::string refusal;
};

} // namespace

Findings search(const Problem &problem, size_t wanted) {
  return Search(problem, wanted, /*takesAny=*/false).run();
}

Findings findAny(const Problem &problem) { return Search(problem, 1, /*takesAny=*/true).run(); }

} // namespace lfc::plan
