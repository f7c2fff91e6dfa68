#include "runtime/device/gpu/Trials.h"

#include "runtime/device/Extents.h"
#include "runtime/device/gpu/Kernels.h"
#include "runtime/device/gpu/Libraries.h"
#include "runtime/device/gpu/base/Stopwatch.h"
#include "runtime/device/gpu/check/TrialData.h"
#include "runtime/device/gpu/check/TrialResults.h"
#include "runtime/ranks/Launcher.h"
#include "runtime/support/Json.h"
#include "runtime/support/Units.h"

#include <nlohmann/json.hpp>

#include <deque>

namespace lfc::runtime::gpu {
namespace {

/// For the commands, whose library may compile its kernels first.
constexpr double commandsPatience = 600;

/// A choice runs five times, and may be slower than the commands.
double patienceFor(double commandsSeconds) { return kernelTimeout() + 20 * commandsSeconds; }

class ReplacementTrial {
public:
  ReplacementTrial(const schema::Artifact &artifact, Gpu &gpu, Kernels &kernels, TrialSite site,
                   const std::function<void(const Verdict &)> &report)
      : artifact(artifact), gpu(gpu), kernels(kernels), site(site), report(report),
        data(*site->trial()), results(*site->trial(), gpu.arenaBytes), tuner(gpu),
        libraries(gpu, tuner, {.deterministic = artifact.deterministic()}) {
    uint32_t location = site.task->commands()->Get(site.position)->location();
    verdict.kind = site->kind();
    verdict.name = fmt::format("{} in {}", site->name()->string_view(),
                               artifact.locations()->Get(location)->string_view());
    verdict.flops = site->flops();
    verdict.choices.resize(site->choices()->size());
  }

  void run() {
    bool hasReference = attempt(0, commandsPatience, "its commands did not run: ", [&] {
      runCommands();
      return "";
    });
    verdict.isConclusive = hasReference;
    for (uint32_t index = 0; hasReference && index < verdict.choices.size(); ++index)
      attempt(index, patienceFor(commandsSeconds), "", [&] { return runChoice(index); });
    verdict.patience = 0;
    report(verdict);
  }

private:
  /// Until `work` has returned its fault, this choice and the later ones count as failed.
  bool attempt(uint32_t index, double patience, const std::string &prefix,
               const std::function<std::string()> &work) {
    auto blame = [&](const std::string &fault) {
      for (Verdict::Choice &choice : std::span(verdict.choices).subspan(index))
        choice.fault = prefix + fault;
    };
    blame(unfinishedFault);
    verdict.patience = patience;
    report(verdict);
    try {
      verdict.choices[index].fault = work();
      return true;
    } catch (const std::runtime_error &error) {
      blame(error.what());
    }
    if (Status result = gpu.driver.finishStream(gpu.stream())) { // such an error stays
      verdict.patience = 0;
      report(verdict);
      throw RunError("the GPU faulted in the trial of the {}: {}; run again, which leaves that "
                     "kernel out",
                     verdict.name, gpu.driver.describe(result));
    }
    verdict.isConclusive = false; // a call was refused, and no kernel has gone wrong
    return false;
  }

  void runCommands() {
    Extents extents(artifact);
    extents.set({}, data.samples);
    std::vector<Enqueue> commands;
    for (uint32_t index = 0; index < site->commands(); ++index) {
      const schema::Command &command = *site.task->commands()->Get(site.position + index);
      commands.push_back(isLibraryCall(command) ? libraries.prepare(*calls.emplace_back(
                                                      command, Share(), extents.segments()))
                                                : kernels.prepare(*command.operation_as_Launch()));
    }
    kernels.uploadTensorMaps();
    auto enqueueAll = [&] {
      for (const Enqueue &enqueue : commands)
        enqueue();
    };
    // A plain kernel is slow, and nothing depends on how slow.
    bool isTimed = !artifact.deterministic() && (!calls.empty() || !site->preferred());
    if (isTimed)
      tuner.settle(soleJob(), 1);
    auto began = std::chrono::steady_clock::now();
    expected = resultOf(enqueueAll);
    commandsSeconds = secondsSince(began);
    if (isTimed)
      verdict.seconds = secondsFor(gpu, enqueueAll);
  }

  std::string runChoice(uint32_t index) {
    Enqueue launches = kernels.prepare(*site->choices()->Get(index));
    kernels.uploadTensorMaps();
    std::string difference = results.differenceOf(resultOf(launches), expected);
    if (difference.empty() && !artifact.deterministic())
      verdict.choices[index].seconds = secondsFor(gpu, launches);
    return difference;
  }

  Image resultOf(const Enqueue &work) {
    gpu.fillArena(0xff); // a workspace may hold anything
    for (const auto &[offset, bytes, pattern] : data.fills)
      gpu.fill(offset, bytes, pattern);
    work();
    std::span image(static_cast<std::byte *>(pinned.get()), results.imageBytes());
    for (const auto &[arenaOffset, imageOffset, bytes] : results.parts)
      gpu.startDownload(arenaOffset, image.subspan(imageOffset, bytes));
    gpu.finish();
    return {image.begin(), image.end()};
  }

  const schema::Artifact &artifact;
  Gpu &gpu;
  Kernels &kernels;
  TrialSite site;
  const std::function<void(const Verdict &)> &report;
  const TrialData data;
  const TrialResults results;
  Owned<void *> pinned = gpu.makePinned(results.imageBytes());
  std::deque<ShortCommand> calls;
  Tuner tuner;
  Libraries libraries;
  Image expected;
  /// By the host's clock, with the copies.
  double commandsSeconds = 0;
  Verdict verdict;
};

} // namespace

int kernelTimeout() { return std::max(1, wholeVariable("LFC_KERNEL_TIMEOUT").value_or(10)); }

std::map<uint32_t, TrialSite> trialSitesOf(const schema::Program &program) {
  std::map<uint32_t, TrialSite> sites;
  for (const schema::Task *task : *program.tasks())
    for (uint32_t position = 0; position < task->commands()->size(); ++position)
      if (const schema::Replacement *own = task->commands()->Get(position)->replacement())
        sites.try_emplace(own->kind(), TrialSite{task, position});
  return sites;
}

std::string Verdict::toJson() const {
  nlohmann::json json = {{"kind", kind},
                         {"name", name},
                         {"flops", flops},
                         {"seconds", seconds},
                         {"conclusive", isConclusive},
                         {"patience", patience},
                         {"choices", nlohmann::json::array()}};
  for (const Choice &choice : choices)
    json["choices"].push_back({{"fault", choice.fault}, {"seconds", choice.seconds}});
  return dumpJson(json) + "\n";
}

std::optional<Verdict> Verdict::fromJson(std::string_view text) try {
  nlohmann::json json = nlohmann::json::parse(text);
  Verdict verdict{.kind = json.at("kind"),
                  .name = json.at("name"),
                  .flops = json.at("flops"),
                  .seconds = json.at("seconds"),
                  .isConclusive = json.at("conclusive"),
                  .patience = json.at("patience")};
  for (const nlohmann::json &choice : json.at("choices"))
    verdict.choices.push_back({choice.at("fault"), choice.at("seconds")});
  return verdict;
} catch (const nlohmann::json::exception &) {
  return std::nullopt;
}

void runTrials(const schema::Artifact &artifact, const schema::Program &program,
               const GpuInfo &info, const std::vector<uint32_t> &kinds,
               const std::function<void(const Verdict &)> &report) {
  std::map<uint32_t, TrialSite> sites = trialSitesOf(program);
  for (uint32_t kind : kinds)
    if (!sites.contains(kind))
      throw InputError("the rank's program has no replacement of kind {}", kind);
  Gpu gpu(info, program.arena_bytes());
  Kernels kernels(artifact, gpu);
  for (uint32_t kind : kinds)
    ReplacementTrial(artifact, gpu, kernels, sites.at(kind), report).run();
}

} // namespace lfc::runtime::gpu
