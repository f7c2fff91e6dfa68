#include "tools/lib/planner/Extrapolation.h"

#include "tools/lib/planner/costs/Prediction.h"
#include "tools/lib/planner/costs/Step.h"

namespace lfc::plan {
namespace {

/// Where a stage's amounts are. `Update` is the time of what a step does once.
enum Amount { Update, States, HandedOver, Times = HandedOver + 3, AmountCount = Times + 18 };

/// A part has the time of its commands, and that of each kind of link, and a task takes the longest
/// of the three. The last micro-batch has times of its own, as it may also reduce the gradients.
std::slice timesOf(int64_t part, bool isLast) {
  return {static_cast<size_t>(Times + 6 * part + (isLast ? 3 : 0)), 3, 1};
}

std::valarray<double> amountsOf(const schema::Program &program,
                                const std::vector<costs::TaskTime> &times, const StageBytes &bytes,
                                int64_t microBatches) {
  std::valarray<double> amounts(AmountCount);
  for (const schema::Invocation *invocation : costs::stepInvocations(program)) {
    if (invocation->action() != schema::Action::Run)
      continue;
    const costs::TaskTime &time = times[invocation->index()];
    auto parts = flatbuffers::GetStringView(program.tasks()->Get(invocation->index())->parts());
    amounts[Update] += parts.empty() ? time.seconds() : 0;
    for (char part : parts) // of all but the last micro-batch, the latest stands
      amounts[timesOf(std::string_view("FIW").find(part),
                      invocation->micro_batch() + 1 == microBatches)] =
          std::valarray{time.seconds(), time.links.within, time.links.between} /
          double(parts.size());
  }
  amounts[States] = bytes.states;
  std::ranges::copy(bytes.handedOver, &amounts[HandedOver]);
  return amounts;
}

} // namespace

bool defersWeightGradients(const Parallelism &parallel) {
  return parallel.pp > 1 &&
         (parallel.schedule == "zero-bubble" || parallel.schedule == "dualpipev");
}

Extrapolation::Extrapolation(const Layout &layout, const Problem &problem)
    : problem(problem), microBatches(problem.microBatchesOf(layout)),
      layers(problem.model.representatives.begin(), problem.model.representatives.end()) {
  std::set<int64_t> lasts = layers;
  for (int64_t layer = problem.model.layers - 2; layer >= 0 && !pair; --layer)
    if (!layers.contains(layer) && !layers.contains(layer + 1)) {
      pair = layer;
      layers.insert({layer, layer + 1});
      lasts.insert(layer + 1);
    }
  lasts.insert({-1, problem.model.layers});

  Layout excerpt = layout;
  excerpt.parallel.pp = std::ssize(lasts);
  excerpt.parallel.schedule = defersWeightGradients(layout.parallel) ? "zero-bubble" : "1f1b";
  int64_t count = std::min<int64_t>(microBatches, 3); // the first, a usual one, and the last
  Sketch compiled = sketch(excerpt, {lasts.begin(), lasts.end()}, count);
  const schema::Artifact &artifact = *schema::GetArtifact(compiled.artifact.data());
  costs::Prediction prediction = costs::predictStep(artifact, problem.cluster);
  for (uint32_t rank = 0; int64_t last : lasts) {
    const StageBytes &bytes = compiled.stages[rank];
    stages[last] = {
        amountsOf(*artifact.programs()->Get(rank), prediction.tasks[rank], bytes, count), bytes};
    ++rank;
  }
  for (const schema::Transfer *transfer : *artifact.programs()->Get(0)->transfers())
    messageBytes += costs::sends(artifact, 0, *transfer) ? double(transfer->range()->bytes()) : 0;
}

/// `lasts` has the last layer of each stage.
Sketch Extrapolation::sketch(Layout layout, const std::vector<int64_t> &lasts, int64_t count) {
  layout.parallel.chunks = 1;
  layout.parallel.layers.clear();
  for (int64_t before = -1; int64_t last : lasts) {
    last = std::min(last, problem.model.layers - 1);
    layout.parallel.layers.push_back(last - std::exchange(before, last));
  }
  CompileOptions options = problem.optionsFor(layout);
  options.globalBatchSize = count * layout.microBatchSize * layout.parallel.dp;
  options.memoryLimit.reset();
  Sketch compiled = sketchArtifact(options, layers);
  effort += compiled.effort;
  return compiled;
}

/// The time of DualPipeV's pairs of tasks, over that of their halves.
double Extrapolation::pairedShare(const Layout &layout) {
  if (!pair || layout.parallel.schedule != "dualpipev" || layout.parallel.ep == 1)
    return 1;
  Layout excerpt = layout;
  excerpt.parallel.pp = 2;
  Sketch compiled = sketch(excerpt, {*pair - 1, *pair, *pair + 1, problem.model.layers}, 6);
  const schema::Artifact &artifact = *schema::GetArtifact(compiled.artifact.data());
  std::vector<costs::TaskTime> times = costs::predictStep(artifact, problem.cluster).tasks[1];
  const auto &tasks = *artifact.programs()->Get(1)->tasks();
  const std::valarray<double> &one = stages.at(problem.model.representatives[*pair]).amounts;
  for (uint32_t task = 0; task < tasks.size(); ++task)
    if (!flatbuffers::GetStringView(tasks[task]->second_parts()).empty())
      return std::min(1.0, times[task].seconds() /
                               (one[timesOf(0, true).start()] + one[timesOf(1, true).start()]));
  return 1;
}

Extrapolation::Stage Extrapolation::stageOf(const ScheduleSurvey::Stage &cut, bool isFirst,
                                            bool isLast) const {
  const std::vector<int64_t> &representatives = problem.model.representatives;
  Stage sum{std::valarray<double>(AmountCount)};
  auto add = [&](int64_t last, double times) {
    const auto &[amounts, bytes] = stages.at(last);
    sum.amounts += times * amounts;
    sum.bytes.temporaries = std::max(sum.bytes.temporaries, bytes.temporaries);
    sum.bytes.communicators = std::max(sum.bytes.communicators, bytes.communicators);
  };
  if (isFirst)
    add(-1, 1);
  if (isLast)
    add(problem.model.layers, 1);
  for (int64_t layer = cut.firstLayer; layer < cut.firstLayer + cut.layers; ++layer)
    add(representatives[layer], 1);
  if (auto joins = double(cut.layers - 1); pair && joins > 0) {
    add(*pair + 1, joins);
    add(representatives[*pair], -joins);
    add(representatives[*pair + 1], -joins);
  }
  return sum;
}

Estimate Extrapolation::estimate(const Layout &layout) {
  const Parallelism &p = layout.parallel;
  // Further rounds of pp micro-batches only repeat the steady state, of which GPipe has none.
  int64_t played =
      p.schedule == "gpipe" ? microBatches : std::min(microBatches, 4 * p.pp + microBatches % p.pp);
  ScheduleSurvey schedule = problem.model.scheduleOf(p, played);
  auto count = std::ssize(schedule.stages);

  struct Rank {
    double now = 0, round = 0, update = 0, states = 0, held = 0, temporaries = 0, communicators = 0;
    std::set<int64_t> neighbours;
  };
  std::vector<Rank> ranks(p.pp);
  std::vector<std::valarray<double>> amounts;
  for (int64_t number = 0; const ScheduleSurvey::Stage &cut : schedule.stages) {
    auto [own, bytes] = stageOf(cut, number == 0, number == count - 1);
    Rank &rank = ranks[cut.rank];
    rank.update += own[Update];
    rank.states += own[States];
    for (size_t handover = 0; handover < cut.inFlight.size(); ++handover)
      rank.held += cut.inFlight[handover] * own[HandedOver + handover];
    rank.temporaries = std::max(rank.temporaries, bytes.temporaries);
    rank.communicators = std::max(rank.communicators, bytes.communicators);
    for (int64_t other : {number - 1, number + 1})
      if (other >= 0 && other < count && schedule.stages[other].rank != cut.rank)
        rank.neighbours.insert(schedule.stages[other].rank);
    amounts.push_back(std::move(own));
    ++number;
  }

  bool sharesHost = p.ranks() <= problem.cluster.devicesPerHost;
  double message = costs::linkTimeOf(costs::Pattern::Pair, messageBytes, {2, sharesHost ? 2 : 1},
                                     problem.cluster)
                       .seconds();
  double paired = pairedShare(layout);
  // When each stage has ended each of its first two parts, by micro-batch.
  std::vector<std::array<double, 2>> ends(count * played);
  for (const std::vector<ScheduleSurvey::Work> &turn : schedule.turns) {
    int64_t own = schedule.stages[turn.front().stage].rank;
    Rank &rank = ranks[own];
    std::valarray<double> times(3);
    for (auto [stage, microBatch, first, last] : turn) {
      if (int64_t from = stage + (first == 0 ? -1 : 1); first < 2 && from >= 0 && from < count)
        rank.now = std::max(rank.now, ends[from * played + microBatch][first] +
                                          (schedule.stages[from].rank == own ? 0 : message));
      for (int64_t part = first; part <= last; ++part)
        times += amounts[stage][timesOf(part, microBatch + 1 == played)];
    }
    times[0] *= turn.size() > 1 ? paired : 1;
    rank.now += times.max();
    rank.round += turn.front().microBatch == played / 2 ? times.max() : 0;
    for (auto [stage, microBatch, first, last] : turn)
      for (int64_t part = first; part <= std::min<int64_t>(last, 1); ++part)
        ends[stage * played + microBatch][part] = rank.now;
  }

  Estimate most;
  double round = std::ranges::max(ranks, {}, &Rank::round).round, link = stages.at(-1).bytes.links;
  for (const Rank &rank : ranks)
    most = {std::max(most.seconds, rank.now + rank.update + double(microBatches - played) * round),
            std::max(most.bytes, rank.states + rank.held + rank.temporaries + rank.communicators +
                                     link * double(rank.neighbours.size())),
            std::max(most.stateBytes, rank.states)};
  return most;
}

} // namespace lfc::plan
