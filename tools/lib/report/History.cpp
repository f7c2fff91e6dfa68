#include "tools/lib/report/History.h"

#include "runtime/support/Error.h"
#include "runtime/support/File.h"
#include "runtime/support/Json.h"

#include <nlohmann/json.hpp>

namespace lfc::report {
namespace {

void addStep(const nlohmann::json &record, const std::string &place, History &history) {
  if (!record.is_object() || !record.contains("step") || !record["step"].is_number_unsigned())
    throw InputError("{}: not a step's metrics, which are a JSON object with a whole `step`",
                     place);
  auto step = record["step"].get<uint64_t>();
  if (step == 0)
    throw InputError("{}: its step is 0, but a run's steps count from 1", place);
  if (step <= history.lastStep)
    throw InputError("{}: step {} follows step {}; give each run's file on its own", place, step,
                     history.lastStep);
  history.lastStep = step;
  if (record.contains("skipped") && record["skipped"] == true)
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
  if (record.contains(tokens) && record[tokens].is_number() && record.contains("seconds") &&
      record["seconds"].is_number()) {
    add("tokens_read", record[tokens].get<double>());
    add("tokens_per_second", record[tokens].get<double>() / record["seconds"].get<double>());
  }
}

} // namespace

History History::read(const std::filesystem::path &given) {
  std::filesystem::path file = isFile(given) ? given : given / "metrics.jsonl";
  if (!isFile(file))
    throw InputError("{} has no metrics.jsonl; name the `output` folder of a run", given.string());
  History history{given.string()};
  std::string text = readFile(file);
  for (size_t begin = 0, line = 1; begin < text.size(); ++line) {
    size_t end = std::min(text.find('\n', begin), text.size());
    std::string_view own = std::string_view(text).substr(begin, end - begin);
    begin = end + 1;
    if (own.find_first_not_of(" \t\r") == std::string_view::npos ||
        (end == text.size() && !own.ends_with('}')))
      continue;
    std::string place = fmt::format("{}:{}", file.string(), line);
    addStep(parseJson(own, place), place, history);
  }
  if (history.lastStep == 0)
    throw InputError("{} has no step yet; try again once the run has taken one", file.string());
  return history;
}

const std::vector<pages::Point> &History::of(const std::string &key) const {
  static const std::vector<pages::Point> none;
  auto found = series.find(key);
  return found == series.end() ? none : found->second;
}

} // namespace lfc::report
