#include "tools/lib/planner/costs/Step.h"
#include "tools/lib/report/inspect/Inspect.h"
#include "tools/lib/report/pages/Chart.h"
#include "tools/lib/report/pages/Figures.h"

#include <span>

namespace lfc::inspect {
using pages::Chart;
using pages::Html;
using pages::Point;
namespace {

constexpr size_t stateColour = 6, heldColour = 0, temporaryColour = 1;

/// The fullest moment in each of the equal slices of a stretch of time.
class Levels {
public:
  struct Level {
    uint64_t held = 0, temporary = 0;
  };

  Levels(double start, double end) : start(start), slice((end - start) / Chart::plotWidth) {}

  size_t sliceAt(double time) const {
    return slice > 0 ? static_cast<size_t>(
                           std::clamp<double>((time - start) / slice, 0, Chart::plotWidth - 1))
                     : 0;
  }

  void raise(double from, double to, Level level) {
    for (size_t place = sliceAt(from); place <= sliceAt(to); ++place)
      if (level.held + level.temporary > levels[place].held + levels[place].temporary)
        levels[place] = level;
  }

  double start, slice;
  std::array<Level, Chart::plotWidth> levels;
};

/// For each task.
std::vector<uint64_t> mostLiveOf(const schema::Program &program) {
  std::vector<uint64_t> mostLive;
  for (const schema::Task *task : *program.tasks()) {
    uint64_t &most = mostLive.emplace_back();
    for (const schema::Command *command : *task->commands())
      most = std::max(most, command->live_bytes());
  }
  return mostLive;
}

/// `spans` follow one another.
Levels levelsOf(const Facts &facts, size_t rank, std::span<const costs::Span> spans, double start,
                double end) {
  const schema::Program &program = facts.ranks[rank].program;
  const schema::Entry &entry = costs::stepEntry(program);
  auto heldAt = [&](uint32_t invocation) {
    return entry.held_bytes() ? entry.held_bytes()->Get(invocation) : 0;
  };
  std::vector<uint64_t> mostLive = mostLiveOf(program);

  Levels levels(start, end);
  double now = start;
  for (const costs::Span &span : spans) {
    if (span.start > now && span.invocation > 0)
      levels.raise(now, span.start, {heldAt(span.invocation - 1), 0});
    uint32_t task = entry.invocations()->Get(span.invocation)->index();
    uint64_t held = heldAt(span.invocation);
    now = span.start;
    if (levels.sliceAt(span.start) == levels.sliceAt(span.end)) {
      levels.raise(now, now, {held, mostLive[task]});
    } else {
      const double *ends = facts.prediction.tasks[rank][task].ends.data();
      for (const schema::Command *command : *program.tasks()->Get(task)->commands()) {
        double from = std::exchange(now, span.start + *ends++);
        levels.raise(from, now, {held, command->live_bytes()});
      }
    }
    now = span.end;
  }
  return levels;
}

double stateBytesOf(const schema::Program &program) {
  double states = 0;
  for (const schema::MemoryUse *use : *program.memory())
    if (std::string_view kind = use->kind()->string_view();
        kind == "weights" || kind == "gradients" || kind == "optimizer")
      states += static_cast<double>(use->bytes());
  return states;
}

/// Stacked on `states`, under a line at `most` bytes.
Html drawLevels(const Levels &levels, double states, uint64_t most, std::string_view lineName,
                std::string_view title) {
  auto top = static_cast<double>(most);
  auto [sizeUnit, size] = top < 0x1p30 ? std::pair("MiB", 0x1p20) : std::pair("GiB", 0x1p30);
  double seconds = levels.slice * Chart::plotWidth;
  auto [timeUnit, time] = timeUnitFor(seconds);

  std::array<std::vector<Point>, 4> edges;
  for (size_t place = 0; place < levels.levels.size(); ++place) {
    auto held = static_cast<double>(levels.levels[place].held);
    auto temporary = static_cast<double>(levels.levels[place].temporary);
    std::array heights = {0.0, states, states + held, states + held + temporary};
    for (size_t edge = 0; edge < edges.size(); ++edge)
      for (size_t side : {place, place + 1}) {
        Point point{static_cast<double>(side) * levels.slice / time, heights[edge] / size};
        std::vector<Point> &points = edges[edge];
        if (points.size() > 1 && points.back().y == point.y && points.rbegin()[1].y == point.y)
          points.pop_back();
        points.push_back(point);
      }
  }
  Chart chart({0, seconds / time, fmt::format("predicted time, {}", timeUnit)},
              {0, 1.1 * top / size, sizeUnit});
  chart.area(edges[0], edges[1], stateColour);
  chart.area(edges[1], edges[2], heldColour);
  chart.area(edges[2], edges[3], temporaryColour);
  chart.level(top / size, fmt::format("{}: {}", lineName, pages::formatBytes(most)));
  return chart.draw(title);
}

} // namespace

Html drawMemoryCurves(const Facts &facts, size_t rank) {
  const schema::Program &program = facts.ranks[rank].program;
  const schema::Entry &entry = costs::stepEntry(program);
  std::span spans(facts.prediction.timeline.ranks[rank]);
  Html charts =
      drawLevels(levelsOf(facts, rank, spans, 0, facts.prediction.timeline.end),
                 stateBytesOf(program), program.arena_bytes(), "arena", "Through the step");
  auto taskOf = [&](const costs::Span &span) {
    return entry.invocations()->Get(span.invocation)->index();
  };
  std::vector<uint64_t> mostLive = mostLiveOf(program);
  auto fullest = std::ranges::max_element(
      spans, {}, [&](const costs::Span &span) { return mostLive[taskOf(span)]; });
  if (fullest != spans.end()) {
    Levels own = levelsOf(facts, rank, {fullest, 1}, fullest->start, fullest->end);
    for (Levels::Level &level : own.levels)
      level.held = 0;
    charts +=
        drawLevels(own, 0, mostLive[taskOf(*fullest)], "most",
                   fmt::format("The fullest task's own: {}",
                               program.tasks()->Get(taskOf(*fullest))->name()->string_view()));
  }

  std::vector<std::pair<size_t, std::string>> key = {
      {stateColour, "weights, gradients and optimizer"}};
  if (entry.held_bytes())
    key.emplace_back(heldColour, "held for later tasks");
  key.emplace_back(temporaryColour, "the running task's own");
  return Html::of(R"({}<div class="pair">{}</div>)", pages::legend(key), charts);
}

} // namespace lfc::inspect
