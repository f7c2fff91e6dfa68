#include "runtime/device/gpu/Replacements.h"

#include "runtime/artifact/Mesh.h"
#include "runtime/device/gpu/Libraries.h"
#include "runtime/device/gpu/TrialProcess.h"
#include "runtime/ranks/Launcher.h"
#include "runtime/support/Cache.h"
#include "runtime/support/File.h"
#include "runtime/support/Pulse.h"

#include <algorithm>
#include <sstream>

namespace lfc::runtime::gpu {
namespace {

/// Keeps each verdict for this GPU, driver, runtime and code.
class VerdictCache {
public:
  VerdictCache(const schema::Artifact &artifact, const GpuInfo &info) {
    CacheKey key;
    key.add(fmt::format("{} {} {} {} {} {}", info.name, info.version, info.driver->library.stamp(),
                        stampOfRuntime(), artifact.deterministic(), kernelTimeout()));
    for (const schema::Module *module : *artifact.modules())
      key.add({reinterpret_cast<const char *>(module->code()->data()), module->code()->size()});
    setting = key.name();
  }

  std::optional<Verdict> recall(TrialSite site) const try {
    std::optional<Verdict> verdict = Verdict::fromJson(readFile(fileOf(site)));
    bool fits = verdict && verdict->kind == site->kind() &&
                verdict->choices.size() == site->choices()->size();
    return fits ? verdict : std::nullopt;
  } catch (const InputError &) {
    return std::nullopt;
  }

  void remember(TrialSite site, const Verdict &verdict) const try {
    if (verdict.isConclusive)
      publishFile(fileOf(site), verdict.toJson());
    else
      std::filesystem::remove(fileOf(site)); // which may say that the trial never finished
  } catch (const std::exception &error) {
    if (verdict.patience == 0)
      fmt::print(stderr, "warning: the next run will try the {} again: {}\n", verdict.name,
                 error.what());
  }

private:
  std::filesystem::path fileOf(TrialSite site) const {
    CacheKey key;
    key.add(setting);
    for (uint32_t index = 0; index < site->commands(); ++index) {
      std::unique_ptr<schema::CommandT> command(
          site.task->commands()->Get(site.position + index)->UnPack());
      flatbuffers::DetachedBuffer packed = packTable(*command);
      key.add({reinterpret_cast<const char *>(packed.data()), packed.size()});
    }
    return cacheFolder("replacements") / key.name();
  }

  std::string setting;
};

/// A line for each kind in the rank's program.
std::string findVerdicts(const schema::Artifact &artifact, int rank, const GpuInfo &info) {
  const schema::Program &program = MeshPoint(artifact, rank).program();
  std::map<uint32_t, TrialSite> sites = trialSitesOf(program);
  VerdictCache cache(artifact, info);
  std::string lines;
  std::vector<uint32_t> unknown;
  for (const auto &[kind, site] : sites)
    if (std::optional<Verdict> verdict = cache.recall(site))
      lines += verdict->toJson();
    else
      unknown.push_back(kind);
  auto take = [&](const Verdict &verdict) {
    cache.remember(sites.at(verdict.kind), verdict);
    if (verdict.patience == 0)
      lines += verdict.toJson();
    pulse::advance();
  };
  unknown = runTrialsApart(artifact, rank, std::move(unknown), take);
  // Here a kernel that faults or hangs ends the run, but the cache then tells the next one.
  if (!unknown.empty()) {
    fmt::print(stderr, "note: lfc-run cannot try the tensor-core kernels in a process of its own, "
                       "so this one does; if it hangs, start it again\n");
    runTrials(artifact, program, info, unknown, take);
  }
  return lines;
}

/// Where several pipeline ranks have tried a kind, the first one's timings and any fault count.
std::map<uint32_t, Verdict> verdictsIn(const std::string &text) {
  std::map<uint32_t, Verdict> verdicts;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    Verdict own = Verdict::fromJson(line).value();
    Verdict &first = verdicts.try_emplace(own.kind, own).first->second;
    for (size_t index = 0; index < own.choices.size(); ++index)
      if (!own.choices[index].fault.empty())
        first.choices.at(index) = own.choices[index];
  }
  return verdicts;
}

std::optional<uint32_t> bestChoiceOf(const Verdict &verdict) {
  std::optional<uint32_t> best;
  for (uint32_t index = 0; index < verdict.choices.size(); ++index)
    if (const Verdict::Choice &own = verdict.choices[index];
        own.fault.empty() && (!best || own.seconds * leastGain < verdict.choices[*best].seconds))
      best = index;
  return best;
}

void warnOfFaults(const Verdict &verdict, const GpuInfo &info) {
  auto failed =
      std::ranges::find_if(verdict.choices, [](const auto &own) { return !own.fault.empty(); });
  if (failed != verdict.choices.end())
    fmt::print(
        stderr,
        "warning: lfc's tensor-core kernel for the {} failed its check on the {}: {}. {}{}\n",
        verdict.name, info.name, failed->fault,
        bestChoiceOf(verdict) ? "That tile size is not used"
                              : "The library or a plain kernel runs in its place",
        verdict.isConclusive ? "; to try it again, empty `replacements` in lfc's cache" : "");
}

struct Family {
  TileChoices choices;
  bool isSound = true, isPreferred = true;
  double ownSeconds = 0, commandsSeconds = 0;

  bool runs() const { return isSound && (isPreferred || ownSeconds * leastGain < commandsSeconds); }
};

} // namespace

TileChoices chooseReplacements(const schema::Artifact &artifact, Job &job, const GpuInfo &info) {
  std::map<uint32_t, TrialSite> sites;
  for (const schema::Program *program : *artifact.programs())
    sites.merge(trialSitesOf(*program));
  auto didNotCompile = [](const auto *own) { return own->optional() && own->code()->size() == 0; };
  if (sites.empty() || std::ranges::any_of(*artifact.modules(), didNotCompile))
    return {};
  // Rank 0 decides this too, as the ranks' environments may differ.
  bool tries = false;
  together(job, [&] { tries = wholeVariable(checkVariable) != 0; });
  if (!gatherValues(job, int{tries}).front())
    return preferredChoices(MeshPoint(artifact, job.rank()).program());

  std::string lines;
  together(job, [&] {
    if (job.rank() % (job.size() / artifact.programs()->size()) == 0)
      lines = findVerdicts(artifact, job.rank(), info);
  });
  std::map<uint32_t, Family> families;
  for (const auto &[kind, verdict] : verdictsIn(broadcast(job, collect(job, lines)))) {
    if (job.rank() == 0)
      warnOfFaults(verdict, info);
    Family &family = families[sites.at(kind)->family()];
    std::optional<uint32_t> best = bestChoiceOf(verdict);
    family.isSound &= best.has_value();
    family.isPreferred &= sites.at(kind)->preferred();
    family.choices[kind] = best.value_or(0);
    family.ownSeconds += verdict.choices[best.value_or(0)].seconds;
    family.commandsSeconds += verdict.seconds;
  }
  TileChoices choices;
  for (auto &[number, family] : families)
    if (family.runs())
      choices.merge(family.choices);
  return choices;
}

} // namespace lfc::runtime::gpu
