#include "tools/lib/planner/costs/Step.h"
#include "tools/lib/report/inspect/Inspect.h"
#include "tools/lib/report/pages/Chart.h"
#include "tools/lib/report/pages/Figures.h"

namespace lfc::inspect {
using pages::Html;
namespace {

constexpr int namesWidth = 58, axisHeight = 20, overviewWidth = 1130;
/// A browser slows down beyond these.
constexpr size_t mostBoxes = 40'000;
constexpr double widestDrawing = 100'000;

/// In the order of their colours.
enum class Role { Forward, Backward, WeightGradient, Pair, Other = 6 };

constexpr std::pair<Role, const char *> roleNames[] = {{Role::Forward, "forward"},
                                                       {Role::Backward, "backward"},
                                                       {Role::WeightGradient, "weights' gradients"},
                                                       {Role::Pair, "forward and backward"},
                                                       {Role::Other, "sums and update"}};

struct Box {
  size_t rank;
  costs::Span span;
  const schema::Task *task;
  uint32_t microBatch;

  Role role() const {
    std::string parts =
        flatbuffers::GetString(task->parts()) + flatbuffers::GetString(task->second_parts());
    auto has = [&](char part) { return parts.find(part) != std::string::npos; };
    return parts.empty() ? Role::Other
           : has('F')    ? (has('I') || has('W') ? Role::Pair : Role::Forward)
           : has('I')    ? Role::Backward
                         : Role::WeightGradient;
  }

  std::string title() const {
    std::string time = pages::formatSeconds(span.end - span.start);
    if (role() == Role::Other)
      return fmt::format("{}: {}", task->name()->string_view(), time);
    std::string what = fmt::format("{} of stage {}, micro-batch {}", task->parts()->string_view(),
                                   task->stage(), microBatch);
    if (!flatbuffers::GetStringView(task->second_parts()).empty())
      what +=
          fmt::format(", with {} of stage {}, micro-batch {}", task->second_parts()->string_view(),
                      task->second_stage(), int64_t{microBatch} + task->lead());
    return fmt::format("{}: {}", what, time);
  }
};

/// In order of start.
std::vector<Box> boxesOf(const Facts &facts) {
  std::vector<Box> boxes;
  for (size_t rank = 0; rank < facts.ranks.size(); ++rank) {
    const schema::Program &program = facts.ranks[rank].program;
    const auto &invocations = costs::stepInvocations(program);
    for (const costs::Span &span : facts.prediction.timeline.ranks[rank]) {
      const schema::Invocation &invocation = *invocations[span.invocation];
      boxes.push_back(
          {rank, span, program.tasks()->Get(invocation.index()), invocation.micro_batch()});
    }
  }
  std::ranges::sort(boxes, {}, [](const Box &box) { return box.span.start; });
  return boxes;
}

double labelWidth(uint32_t microBatch) {
  return 4 + 7 * static_cast<double>(std::to_string(microBatch).size());
}

struct Lanes {
  size_t count;
  int height;

  int bottom() const { return static_cast<int>(count) * height; }

  Html names() const {
    Html texts;
    for (size_t rank = 0; rank < count; ++rank)
      texts.add(R"(<text x="-6" y="{}" text-anchor="end">rank {}</text>)",
                rank * height + height / 2 + 4, rank);
    return texts;
  }

  Html draw(const std::vector<Box> &boxes, double seconds, double width) const {
    auto [unit, unitSeconds] = timeUnitFor(seconds);
    double scale = width / seconds;
    Html marks;
    for (double tick : pages::Axis{0, seconds / unitSeconds}.ticks(static_cast<int>(width / 90)))
      if (double x = tick * unitSeconds * scale; x < width - 50)
        marks.add(R"(<line class="grid" x1="{0:.1f}" x2="{0:.1f}" y2="{1}"/>)"
                  R"(<text x="{0:.1f}" y="{1}" dx="3" dy="-3">{2} {3}</text>)",
                  x, bottom() + axisHeight, pages::tickLabel(tick), unit);
    for (const Box &box : boxes) {
      double x = box.span.start * scale, wide = (box.span.end - box.span.start) * scale;
      size_t y = box.rank * height;
      marks.add(R"(<rect class="fill{}" x="{:.2f}" y="{}" width="{:.2f}" height="{}">)"
                "<title>{}</title></rect>\n",
                static_cast<int>(box.role()), x, y, wide > 6 ? wide - 1 : wide, height - 2,
                box.title());
      if (box.role() != Role::Other && wide >= labelWidth(box.microBatch))
        marks.add(R"(<text class="inside" x="{:.1f}" y="{}">{}</text>)", x + wide / 2 - 0.5,
                  y + height / 2 + 3, box.microBatch);
    }
    return marks;
  }
};

/// The points a second at which nearly all boxes have room for their numbers.
double legibleScale(const std::vector<Box> &boxes) {
  std::vector<double> scales;
  for (const Box &box : boxes)
    if (box.role() != Role::Other && box.span.end > box.span.start)
      scales.push_back((labelWidth(box.microBatch) + 1) / (box.span.end - box.span.start));
  std::ranges::sort(scales);
  return scales.empty() ? 0 : scales[scales.size() * 9 / 10];
}

} // namespace

Html drawTimeline(const Facts &facts) {
  std::vector<Box> boxes = boxesOf(facts);
  double seconds = facts.prediction.timeline.end;
  if (seconds <= 0)
    return {};
  std::vector<std::pair<size_t, std::string>> key;
  for (auto [role, name] : roleNames)
    if (std::ranges::find(boxes, role, &Box::role) != boxes.end())
      key.emplace_back(static_cast<size_t>(role), name);
  Html html = pages::legend(key);
  if (boxes.size() > mostBoxes) {
    html.add("<p>Only the first {} of its {} tasks are drawn.</p>", pages::withCommas(mostBoxes),
             pages::withCommas(boxes.size()));
    boxes.resize(mostBoxes);
    seconds = boxes.back().span.end;
  }

  Lanes lanes{facts.ranks.size(), facts.ranks.size() > 8 ? 15 : 24};
  html.add(R"(<svg id="timeline" class="fit" role="img" aria-label="The whole step" )"
           R"(viewBox="-{} 0 {} {}">{}{}</svg>)",
           namesWidth, namesWidth + overviewWidth, lanes.bottom() + axisHeight, lanes.names(),
           lanes.draw(boxes, seconds, overviewWidth));
  double width = std::min(legibleScale(boxes) * seconds, widestDrawing);
  if (width <= overviewWidth)
    return html;
  lanes.height = std::max(lanes.height, 18);
  html.add(R"(<h3>Enlarged, with micro-batches' numbers: scroll sideways</h3><div class="beside">)"
           R"(<svg width="{0}" height="{1}" viewBox="-{0} 0 {0} {1}">{2}</svg>)"
           R"(<div class="scroll" tabindex="0"><svg id="enlarged" width="{3:.0f}" height="{1}">)"
           "{4}</svg></div></div>",
           namesWidth, lanes.bottom() + axisHeight, lanes.names(), width,
           lanes.draw(boxes, seconds, width));
  return html;
}

} // namespace lfc::inspect
