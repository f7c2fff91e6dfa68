#include "tools/lib/conformance/Suite.h"

#include "runtime/artifact/ArtifactFile.h"
#include "runtime/device/gpu/Finish.h"
#include "runtime/support/Cache.h"
#include "tools/lib/Program.h"
#include "tools/lib/conformance/Manifest.h"

#include <fmt/chrono.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>

namespace lfc::conformance {
namespace {

using Json = nlohmann::ordered_json;

constexpr int reportVersion = 1;

struct Outcome {
  std::string status, detail;
  std::optional<Difference> difference;
};

class Suite {
public:
  Suite(fs::path lfcRun, fs::path folder, const Manifest &manifest)
      : lfcRun(std::move(lfcRun)), folder(std::move(folder)), manifest(manifest),
        binding(manifest.target, manifest.description) {
    if (!manifest.isEmulated && !manifest.isOnlyCompiled)
      gpu = findGpu(binding, "run it beside the GPU, or stage it for emulated:" + manifest.target);
  }

  Json header() const {
    auto now = std::chrono::system_clock::to_time_t(std::chrono::system_clock::now());
    Json device;
    if (gpu)
      device = {{"name", gpu->name},
                {"version", gpu->version},
                {"count", gpu->count},
                {"multiprocessors", gpu->multiprocessors},
                {"memory", gpu->totalBytes}};
    return {{"format_version", reportVersion},
            {"lfc", LFC_VERSION},
            {"date", fmt::format("{:%F}", fmt::gmtime(now))},
            {"target", manifest.target},
            {"how", manifest.isOnlyCompiled ? "compiled"
                    : gpu                   ? "hardware"
                                            : "emulated"},
            {"device", device},
            {"checks", Json::array()},
            {"description", manifest.description}};
  }

  Outcome run(const StagedCheck &check) const {
    Outcome outcome{check.status, check.detail};
    try {
      if (check.status.empty())
        outcome = attempt(check);
    } catch (const std::exception &error) {
      outcome = {"failed", error.what()};
    }
    if (!check.fallback.empty())
      outcome.detail += "; " + check.fallback;
    std::string key = fmt::format("{}{}", failuresSection, check.name);
    if (binding.has(key) && outcome.status == "failed")
      return {"known failure", binding.text(key) + ": " + outcome.detail, outcome.difference};
    if (binding.has(key) && outcome.status == "passed")
      outcome.detail += "; it can go from known_failures";
    return outcome;
  }

private:
  Outcome attempt(const StagedCheck &check) const {
    fs::path staged = folder / check.name;
    TemporaryFolder scratch;
    auto artifact = runtime::ArtifactFile::load(staged / stagedArtifactName);
    if (runtime::isUnfinished(*artifact)) {
      try {
        std::string finished = runtime::finishArtifact(*artifact);
        fs::copy(staged, scratch / check.name, fs::copy_options::recursive);
        staged = scratch / check.name;
        publishFile(staged / stagedArtifactName, finished);
      } catch (const runtime::gpu::Absent &) {
        if (!manifest.isOnlyCompiled)
          throw;
        return {"only compiled", "to source, as the vendor's compiler is absent"};
      }
    }
    if (manifest.isOnlyCompiled)
      return {"only compiled", "--compile-only is set"};
    try {
      if (gpu)
        gpu->checkRoomFor(check.ranks);
    } catch (const InputError &) {
      return {"only compiled", fmt::format("it needs {} GPUs, or LFC_SHARE_GPUS=1", check.ranks)};
    }
    Difference worst = worstDifference(runTrial(check.procedure, lfcRun, staged), check.expected);
    return {worst.error <= worst.tolerance ? "passed" : "failed",
            fmt::format("off by {:.1e} of {:.1e} in {}", worst.error, worst.tolerance, worst.where),
            worst};
  }

  fs::path lfcRun, folder;
  const Manifest &manifest;
  runtime::gpu::Binding binding;
  std::optional<runtime::gpu::GpuInfo> gpu;
};

Json entryFor(const StagedCheck &check, const Outcome &outcome) {
  return {{"name", check.name},
          {"covers", check.covers},
          {"status", outcome.status},
          {"error", outcome.difference ? Json(outcome.difference->error) : Json()},
          {"tolerance", outcome.difference ? Json(outcome.difference->tolerance) : Json()},
          {"detail", outcome.detail},
          {"calls_libraries", check.callsLibraries},
          {"fallback", check.fallback.empty() ? Json() : Json(check.fallback)}};
}

} // namespace

void requireCheck(std::string_view name, std::string_view place,
                  const std::vector<std::string> &names) {
  if (std::ranges::count(names, name) == 0)
    throw InputError("{} names {}, but the checks are {}", place, name, fmt::join(names, ", "));
}

runtime::gpu::GpuInfo findGpu(const runtime::gpu::Binding &binding, std::string_view wayOut) try {
  auto gpu = runtime::gpu::GpuInfo::first(binding);
  gpu.checkVersion();
  return gpu;
} catch (const runtime::gpu::Absent &error) {
  throw InputError("{}. With no GPU here, {}", error.what(), wayOut);
}

bool runSuite(const fs::path &lfcRun, const fs::path &folder, const RunOptions &options) {
  const Manifest manifest = Manifest::read(folder);
  std::vector<std::string> names;
  std::ranges::transform(manifest.checks, std::back_inserter(names), &StagedCheck::name);
  for (const std::string &name : options.only)
    requireCheck(name, "--only", names);
  Suite suite(lfcRun, folder, manifest);
  Json report = suite.header();
  // It is written after each check, in case the next takes the machine down.
  auto save = [&] {
    publishFile(options.report, report.dump(1, ' ', false, Json::error_handler_t::replace) + "\n");
  };
  save();

  std::map<std::string, int> counts;
  for (const StagedCheck &check : manifest.checks) {
    if (!options.only.empty() && std::ranges::count(options.only, check.name) == 0)
      continue;
    Outcome outcome = suite.run(check);
    ++counts[outcome.status];
    fmt::print("{:<21}{:<15}{}\n", check.name, outcome.status, outcome.detail);
    std::fflush(stdout);
    report["checks"].push_back(entryFor(check, outcome));
    save();
  }
  for (const auto &[status, count] : counts)
    fmt::print("{} {}; ", count, status);
  fmt::print("the report is {}\n", options.report);
  return !counts.contains("failed");
}

} // namespace lfc::conformance
