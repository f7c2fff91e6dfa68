#include "tools/lfc/RecipeSteps.h"

#include "runtime/ranks/Launcher.h"
#include "runtime/recipe/Keys.h"
#include "tools/lib/compiler/targets/Probe.h"
#include "tools/lib/planner/Search.h"
#include "tools/lib/report/pages/Figures.h"

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <iterator>
#include <sstream>

namespace lfc::driver {
namespace {

/// `lfc plan`'s default, so that `parallel: auto` makes the same search.
constexpr size_t leastWanted = 5;
constexpr int64_t mostDevices = 1 << 20;

int64_t countDevices(const recipe::Recipe &recipe, const codegen::Target &target) try {
  if (recipe.devices)
    return *recipe.devices;
  if (std::optional<runtime::Launcher> launcher = runtime::detectLauncher())
    return launcher->size;
  return target.host ? 1 : runtime::gpu::GpuInfo::first(targets::bindingOf(target)).count;
} catch (const runtime::gpu::Absent &) {
  throw InputError("this machine has no {} to count, so a layout cannot be chosen; add --devices N",
                   target.name);
}

class Planner {
public:
  Planner(const recipe::Settings &settings, const fs::path &model, RunsOn runsOn, bool hadLayout)
      : recipe(settings.read()), options(chooseOptions(recipe, runsOn)),
        devices(countDevices(recipe, options.target)), hadLayout(hadLayout),
        file(recipe.cluster ? costs::ClusterFile::load(*recipe.cluster) : costs::ClusterFile()) {
    addConfig(options, recipe, model);
    for (const recipe::Key &key : recipe::allKeys())
      if ((key.name.starts_with("parallel.") || key.name == "micro_batch_size" ||
           key.name == "recompute") &&
          settings.isPinned(key.name))
        pinned.emplace(key.name);
    const codegen::Target &target = options.target;
    hardware = target.host ? costs::Hardware{target.name, true, target.host->features}
                           : costs::Hardware{target.name, false, {}, target.gpu->settings};
  }

  plan::Findings find(size_t count) {
    survey = surveyModel(options);
    plan::Findings findings = plan::search(problemFor(devices), std::max(count, leastWanted));
    if (findings.choices.empty())
      refuse(findings);
    findings.choices.resize(std::min(count, findings.choices.size()));
    return findings;
  }

  std::vector<std::string> overridesOf(const plan::Choice &choice, int64_t count) const {
    std::vector<std::string> overrides = plan::overridesFor(choice.layout);
    if (hadLayout)
      overrides.insert(overrides.begin(), "parallel=none");
    // A CPU's `auto` is another where one process compiles for all.
    if (choice.layout.recompute == "auto" && options.target.host && recipe.memoryLimit.automatic)
      overrides.push_back(fmt::format("memory_limit={}", *problemFor(count).options.memoryLimit));
    if (recipe.globalBatchSize == 0)
      overrides.push_back(fmt::format("global_batch_size={}", globalBatchFor(count)));
    return overrides;
  }

  /// `auto` is what it would be with data parallelism alone, so that all layouts take the same
  /// step.
  int64_t globalBatchFor(int64_t count) const {
    int64_t unit = std::lcm(recipe.microBatchSize * count, recipe.objective.rollouts.generations);
    return recipe.globalBatchSize > 0 ? recipe.globalBatchSize : (8 + unit - 1) / unit * unit;
  }

  plan::Problem problemFor(int64_t count) const {
    plan::Problem problem{options, pinned, survey, count, {hardware, file, count}};
    problem.options.globalBatchSize = globalBatchFor(count);
    if (options.target.host && recipe.memoryLimit.automatic)
      problem.options.memoryLimit = hostMemory() / std::min(count, problem.cluster.devicesPerHost);
    return problem;
  }

  std::string cacheName() const {
    plan::Problem problem = problemFor(devices);
    CacheKey key;
    addOptions(key, problem.options, recipe.run.modelOverrides);
    key.add(fmt::format("{} {} {}", devices, pinned, recipe.globalBatchSize));
    key.add(problem.cluster.resolved.toYaml());
    return key.name();
  }

  const recipe::Recipe recipe;
  CompileOptions options;
  int64_t devices;

private:
  /// Every multiple of the pinned degrees up to `host`, and then of that: 1, 2, 3, 4, 6, 8 times.
  int64_t nextCount(int64_t count, int64_t host) const {
    int64_t unit = options.parallel.ranks();
    if (count < host)
      return count + unit - count % unit;
    unit = std::lcm(unit, host);
    auto lower = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(count / unit)));
    return unit *
           std::max<int64_t>(1, count / unit < lower + lower / 2 ? lower + lower / 2 : 2 * lower);
  }

  std::string describeEnough() const {
    int64_t host = hardware.isCpu ? 32 : problemFor(devices).cluster.devicesPerHost;
    uint64_t effort = 0;
    for (int64_t count = nextCount(devices, host);
         count <= mostDevices && effort < plan::effortLimit; count = nextCount(count, host)) {
      plan::Findings found = plan::findAny(problemFor(count));
      effort += found.effort;
      if (!found.choices.empty())
        return fmt::format("{} devices would do, with {}. Otherwise", count,
                           fmt::join(overridesOf(found.choices.front(), count), " "));
    }
    return "No larger count of devices was found that would do, so";
  }

  [[noreturn]] void refuse(const plan::Findings &findings) const {
    plan::Problem problem = problemFor(devices);
    std::string what = fmt::format("no layout of {} device{}", devices, devices == 1 ? "" : "s");
    if (!pinned.empty())
      what += fmt::format(" that keeps {}", fmt::join(pinned, ", "));
    if (!findings.leastBytes)
      throw InputError("{} works: {}. {} change that", what, plan::obstacleTo(problem),
                       describeEnough());
    bool mayOffload = !options.target.host && !options.offload.optimizer;
    throw InputError(
        "{} fits: the leanest that was compiled needs {} a device, but memory_limit is "
        "{}. {} lower seq_length{}{}{}",
        what, pages::formatBytes(*findings.leastBytes),
        pages::formatBytes(*problem.options.memoryLimit), describeEnough(),
        mayOffload ? ", or set offload" : "", options.lora ? "" : ", or set lora",
        hardware.isCpu ? ". The target is a CPU; to plan for GPUs, name one: target=cuda:h100"
                       : "");
  }

  bool hadLayout;
  costs::ClusterFile file;
  costs::Hardware hardware;
  std::set<std::string, std::less<>> pinned;
  ModelSurvey survey;
};

} // namespace

std::string describePlans(const recipe::Settings &settings, const fs::path &model, bool hadLayout,
                          size_t count, bool json) {
  Planner planner(settings, model, RunsOn::AnyMachine, hadLayout);
  plan::Findings findings = planner.find(count);
  int64_t sequences = planner.globalBatchFor(planner.devices);
  auto tokens = static_cast<double>(sequences * planner.options.objective.sideCount() *
                                    planner.options.seqLength);
  std::string table =
      fmt::format("{} x {}, at {} sequences of {} tokens a step. Of {} layouts, {} were compiled "
                  "whole; these fit best.\n"
                  "Memory is planned. Times are predicted, not measured.\n\n"
                  "{:>2} {:>14} {:>17} {:>11}  {}\n",
                  pages::withCommas(planner.devices), planner.options.target.name, sequences,
                  planner.options.seqLength, pages::withCommas(findings.layouts), findings.compiled,
                  "", "predicted step", "tokens/s a device", "peak memory", "recompute");
  auto list = nlohmann::ordered_json::array();
  for (const plan::Choice &choice : findings.choices) {
    std::vector<std::string> overrides = planner.overridesOf(choice, planner.devices);
    list.push_back({{"overrides", overrides},
                    {"peak_bytes", choice.peakBytes},
                    {"step_seconds", choice.stepSeconds},
                    {"recompute", choice.recomputed}});
    table += fmt::format(
        "{:>2} {:>14} {:>17} {:>11}  {}\n   {}\n", list.size(),
        pages::formatSeconds(choice.stepSeconds),
        pages::formatRate(tokens / choice.stepSeconds / static_cast<double>(planner.devices)),
        pages::formatBytes(choice.peakBytes), choice.recomputed, fmt::join(overrides, " "));
  }
  return json ? list.dump(2) + '\n'
              : table + fmt::format("\nThe predictions assume:\n- {}\n",
                                    fmt::join(findings.choices.front().assumptions, "\n- "));
}

void chooseLayout(recipe::Settings &settings, const fs::path &model, RunsOn runsOn) {
  Planner planner(settings, model, runsOn, /*hadLayout=*/true);
  fs::path file = cacheFolder("layouts") / planner.cacheName();
  std::string line = isFile(file) ? readFile(file) : "";
  if (!line.ends_with('\n')) {
    fmt::print(stderr, "choosing a layout for {} x {}\n", planner.devices,
               planner.options.target.name);
    plan::Choice best = planner.find(1).choices.front();
    line = fmt::format("{}\n", fmt::join(planner.overridesOf(best, planner.devices), " "));
    publishFile(file, line);
  }
  fmt::print(stderr, "parallel is auto, and comes to: {}", line.substr(line.find(' ') + 1));
  std::istringstream words(line);
  settings.addArguments(std::vector(std::istream_iterator<std::string>(words), {}));
  settings.forget("cluster"); // which has had its effect
}

} // namespace lfc::driver
