#include "tools/lib/report/Report.h"

#include "runtime/support/Error.h"
#include "runtime/support/File.h"
#include "runtime/support/Json.h"
#include "tools/lib/report/pages/Chart.h"
#include "tools/lib/report/pages/Figures.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <set>
#include <span>
#include <sstream>

namespace lfc::report {
using pages::Chart;
using pages::Html;
using pages::Point;
namespace {

/// What a run's metrics.jsonl holds.
struct History {
  /// Empty for a key that the run lacks.
  const std::vector<Point> &of(const std::string &key) const {
    static const std::vector<Point> none;
    auto found = series.find(key);
    return found == series.end() ? none : found->second;
  }

  std::string name;
  /// By key, the finite values over their steps; and `tokens_per_second`.
  std::map<std::string, std::vector<Point>> series;
  uint64_t lastStep = 0;
  std::vector<uint64_t> skipped;
};

void addStep(nlohmann::json record, const std::string &place, History &history) {
  if (!record.is_object() || !record["step"].is_number_unsigned())
    throw InputError("{}: not a step's metrics, which are a JSON object with a whole `step`",
                     place);
  auto step = record["step"].get<uint64_t>();
  if (step == 0)
    throw InputError("{}: its step is 0, but a run's steps count from 1", place);
  if (step <= history.lastStep)
    throw InputError("{}: step {} follows step {}; give each run's file on its own", place, step,
                     history.lastStep);
  history.lastStep = step;
  if (record["skipped"] == true)
    history.skipped.push_back(step);
  auto add = [&](const std::string &key, double value) {
    if (std::abs(value) < 1e100)
      history.series[key].push_back({static_cast<double>(step), value});
  };
  for (const auto &[key, value] : record.items())
    if (value.is_number() && key != "step")
      add(key, value.get<double>());
  // Runs of earlier releases counted only the targets.
  const char *tokens = record.contains("input_tokens") ? "input_tokens" : "tokens";
  if (record[tokens].is_number() && record["seconds"].is_number()) {
    add("tokens_read", record[tokens].get<double>());
    add("tokens_per_second", record[tokens].get<double>() / record["seconds"].get<double>());
  }
}

/// From a run's folder or the file itself. A last line that is still being written is left out.
History readHistory(const std::filesystem::path &given) {
  std::filesystem::path file = isFile(given) ? given : given / "metrics.jsonl";
  if (!isFile(file))
    throw InputError("{} has no metrics.jsonl; name the `output` folder of a run", given.string());
  History history{given.string()};
  std::istringstream lines(readFile(file));
  std::string own;
  for (size_t line = 1; std::getline(lines, own); ++line) {
    if (own.find_first_not_of(" \t\r") == own.npos || (lines.eof() && !own.ends_with('}')))
      continue;
    std::string place = fmt::format("{}:{}", file.string(), line);
    addStep(parseJson(own, place), place, history);
  }
  if (history.lastStep == 0)
    throw InputError("{} has no step yet; try again once the run has taken one", file.string());
  return history;
}

/// Neighbouring steps as one point, with their range, so that no spike is lost.
struct Thinned {
  std::vector<Point> mean, least, most;
};

Thinned thin(const std::vector<Point> &points) {
  size_t stride = (points.size() + Chart::plotWidth - 1) / Chart::plotWidth;
  Thinned thinned;
  for (size_t first = 0; first < points.size(); first += stride) {
    auto part = std::span(points).subspan(first, std::min(stride, points.size() - first));
    Point mean;
    for (Point point : part)
      mean = {mean.x + point.x / double(part.size()), mean.y + point.y / double(part.size())};
    auto [least, most] = std::ranges::minmax(part, {}, &Point::y);
    thinned.mean.push_back(mean);
    if (stride > 1) {
      thinned.least.push_back({mean.x, least.y});
      thinned.most.push_back({mean.x, most.y});
    }
  }
  return thinned;
}

struct Metric {
  std::string key, title;
  bool startsAtZero = false;
};

/// Its validation values are dots.
Html drawMetric(const std::vector<History> &runs, const Metric &metric) {
  std::string validationKey = "val_" + metric.key;
  std::vector<double> values;
  double lastStep = 0;
  bool validates = false;
  for (const History &run : runs) {
    lastStep = std::max(lastStep, static_cast<double>(run.lastStep));
    validates |= !run.of(validationKey).empty();
    for (const std::string &key : {metric.key, validationKey})
      for (Point point : run.of(key))
        values.push_back(point.y);
  }
  if (values.empty())
    return {};
  // One step that blew up would flatten all others.
  std::ranges::sort(values);
  double low = metric.startsAtZero ? std::min(0.0, values.front()) : values.front();
  double usual = values[(values.size() - 1) * 9 / 10];
  double high = usual > low ? std::min(values.back(), low + 20 * (usual - low)) : values.back();
  double margin = (high - low) / 25;
  Chart chart({0, lastStep, "step", true},
              {low == 0 ? 0 : low - margin, high > 0 || low < 0 ? high + margin : 1});

  bool skips = false;
  for (size_t number = 0; number < runs.size(); ++number) {
    if (metric.key == "loss")
      for (size_t place = 0, count = runs[number].skipped.size(); place < count;
           place += 1 + count / Chart::plotWidth, skips = true)
        chart.flag(static_cast<double>(runs[number].skipped[place]), number);
    Thinned curve = thin(runs[number].of(metric.key));
    if (!curve.most.empty())
      chart.area(curve.least, curve.most, number, /*faint=*/true);
    chart.line(curve.mean, number, number / pages::colourCount);
    chart.dots(thin(runs[number].of(validationKey)).mean, number, validationKey);
  }
  std::string title = metric.title + (validates ? ", with validation as dots" : "");
  if (skips)
    title += "; bars at the top are skipped steps";
  if (high < values.back())
    title += fmt::format(" (cut off: it reaches {:.3g})", values.back());
  return chart.draw(title);
}

Html summarize(const std::vector<History> &runs) {
  std::vector<pages::Row> rows;
  for (const History &run : runs) {
    auto last = [&](const char *key, auto format) -> std::string {
      return run.of(key).empty() ? "" : format(run.of(key).back().y);
    };
    auto sum = [&](const char *key) {
      double total = 0;
      for (Point point : run.of(key))
        total += point.y;
      return total;
    };
    auto loss = [](double value) { return fmt::format("{:.4f}", value); };
    bool isCurrent = !run.of("loss").empty() && run.of("loss").back().x == double(run.lastStep);
    size_t dashes = rows.size() / pages::colourCount;
    rows.push_back(
        {Html::of("{}{}{}", pages::swatch(rows.size()), run.name, dashes > 0 ? " (dashed)" : ""),
         pages::withCommas(run.lastStep), pages::withCommas(run.skipped.size()),
         isCurrent ? last("loss", loss) : "not finite", last("val_loss", loss),
         pages::formatRate(sum("tokens_read")), pages::formatSeconds(sum("seconds")),
         sum("seconds") > 0 ? pages::formatRate(sum("tokens_read") / sum("seconds")) : "",
         last("device_bytes",
              [](double bytes) { return pages::formatBytes(std::llround(bytes)); })});
  }
  return pages::table({"Run", ">Steps", ">Skipped", ">Last loss", ">Last validation", ">Tokens",
                       ">Time in steps", ">Tokens/s", ">Device memory"},
                      rows);
}

} // namespace

std::string describeRuns(const std::vector<std::string> &folders) {
  std::vector<History> runs;
  std::ranges::transform(folders, std::back_inserter(runs), readHistory);
  std::vector<Metric> metrics = {{"loss", "Loss"},
                                 {"grad_norm", "Gradient norm", true},
                                 {"lr", "Learning rate", true},
                                 {"tokens_per_second", "Throughput, tokens/s", true}};
  std::set<std::string> known = {"tokens",  "input_tokens", "tokens_read", "total_tokens",
                                 "seconds", "device_bytes", "padding"};
  for (const Metric &metric : metrics)
    known.insert(metric.key);
  for (const History &run : runs)
    for (const auto &[key, points] : run.series)
      if (!key.starts_with("val_") && known.insert(key).second)
        metrics.push_back({key, key});
  Html charts;
  for (const Metric &metric : metrics)
    charts += drawMetric(runs, metric);
  return pages::page(runs.size() == 1 ? runs.front().name : fmt::format("{} runs", runs.size()),
                     "Where steps outnumber a chart's points, the line is their mean and the band "
                     "their range.",
                     Html::of(R"({}<div class="pair">{}</div>)", summarize(runs), charts));
}

} // namespace lfc::report
