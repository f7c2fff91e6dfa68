#include "tools/lfc/Compilation.h"

#include "passes/optimizer/DescribeRules.h"
#include "runtime/artifact/ArtifactFile.h"
#include "runtime/checkpoint/Checkpoint.h"
#include "runtime/checkpoint/RunFolder.h"
#include "runtime/device/gpu/Finish.h"
#include "runtime/support/Cache.h"
#include "runtime/support/Error.h"
#include "runtime/support/File.h"
#include "runtime/support/Json.h"
#include "runtime/train/Train.h"
#include "tools/lib/compiler/FindTarget.h"
#include "tools/lib/compiler/ModelConfig.h"
#include "tools/lib/compiler/targets/Probe.h"
#include "tools/lib/report/inspect/Facts.h"

#include <fmt/ranges.h>
#include <link.h>
#include <nlohmann/json.hpp>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>

namespace lfc::driver {
namespace fs = std::filesystem;
namespace {

/// This program by its content, and the libraries that it has loaded by size and date: LLVM is
/// too large to read at each start.
void addCompilerIdentity(CacheKey &key) {
  key.addFile("/proc/self/exe");
  std::vector<std::string> libraries;
  dl_iterate_phdr(
      [](dl_phdr_info *library, size_t, void *names) {
        static_cast<std::vector<std::string> *>(names)->emplace_back(library->dlpi_name);
        return 0;
      },
      &libraries);
  for (const std::string &library : libraries)
    if (library.find("libLLVM") != std::string::npos ||
        library.find("libMLIR") != std::string::npos)
      key.add(fmt::format("{} {}", fs::file_size(library),
                          fs::last_write_time(library).time_since_epoch().count()));
}

void addLayout(CacheKey &key, const Parallelism &parallel) {
  const auto &[dp, zero, tp, sequence, tpY, tpSlices, pp, schedule, chunks, layers, cp, cpMode,
               cpWindow, ep, epReserve] = parallel;
  key.add(fmt::format("{}", std::tie(dp, zero, tp, sequence, tpY, tpSlices, pp, schedule, chunks,
                                     layers, cp, cpMode, cpWindow, ep)));
  key.add(epReserve ? fmt::to_string(*epReserve) : "auto");
}

std::string readMlirFile(const std::string &key, const fs::path &file) {
  if (!isFile(file))
    throw InputError("{} is {}, which is no file; a path in a recipe is relative to the recipe",
                     key, file.string());
  return readFile(file);
}

/// With the text of each file that a rule names.
Optimization withSources(Optimization optimization) {
  for (size_t number = 0; number < optimization.rules.size(); ++number)
    if (auto *written = std::get_if<WrittenSlices>(&optimization.rules[number].slice))
      written->source =
          readMlirFile(fmt::format("optimizer.groups[{}].slice.file", number), written->file);
  return optimization;
}

runtime::gpu::GpuInfo cardFor(const codegen::Target &target, const std::string &written) try {
  auto card = runtime::gpu::GpuInfo::first(targets::bindingOf(target));
  card.checkVersion();
  return card;
} catch (const runtime::gpu::Absent &error) {
  throw InputError(
      "target is {0}, but this machine has no GPU that lfc can use: {1}. Otherwise set "
      "target=cpu or target=emulated:{0}, or add --stage DIR to run elsewhere",
      written, error.what());
}

/// Source is compiled again once the vendor's compiler has been installed.
bool isFinishedArtifact(const fs::path &file) {
  if (!fs::exists(file))
    return false;
  try {
    return !runtime::isUnfinished(*runtime::ArtifactFile::load(file));
  } catch (const InputError &) {
    return false;
  }
}

} // namespace

uint64_t hostMemory() {
  uint64_t least = uint64_t(sysconf(_SC_PHYS_PAGES)) * uint64_t(sysconf(_SC_PAGESIZE));
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    bool unified = line.starts_with("0::");
    if (!unified && line.find(":memory:") == std::string::npos)
      continue;
    fs::path root = unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory";
    fs::path group = line.substr(line.find(":/") + 2);
    for (;; group = group.parent_path()) {
      std::ifstream file(root / group / (unified ? "memory.max" : "memory.limit_in_bytes"));
      if (uint64_t limit = 0; file >> limit)
        least = std::min(least, limit);
      if (!group.has_relative_path())
        break;
    }
  }
  return least;
}

CompileOptions chooseOptions(const recipe::Recipe &recipe, RunsOn runsOn) {
  std::optional<targets::Probe> detected =
      recipe.target == "auto" ? targets::detectGpu() : std::nullopt;
  codegen::Target target = findTarget(detected                  ? detected->target
                                      : recipe.target == "auto" ? "cpu"
                                                                : recipe.target);
  std::optional<runtime::gpu::GpuInfo> card = detected ? detected->card : std::nullopt;
  if (!card && runsOn == RunsOn::ThisMachine && !target.host)
    card = cardFor(target, recipe.target);

  std::optional<uint64_t> limit = recipe.memoryLimit.bytes;
  uint64_t ranksHere = runsOn == RunsOn::ThisMachine ? recipe.parallel.ranks() : 1;
  if (recipe.memoryLimit.automatic)
    limit = card           ? card->usableBytes()
            : !target.host ? target.gpu->usableBytes
                           : hostMemory() / ranksHere;
  std::optional<GraphFile> graph;
  if (recipe.graph)
    graph = {*recipe.graph, readMlirFile("graph", *recipe.graph)};
  return {.target = target,
          .precision = recipe.precision,
          .fp8Scaling = recipe.fp8Scaling,
          .recompute = recipe.recompute,
          .offload = recipe.offload,
          .deterministic = recipe.deterministic,
          .seqLength = recipe.seqLength,
          .microBatchSize = recipe.microBatchSize,
          .choosesMicroBatch = recipe.choosesMicroBatch,
          .globalBatchSize = recipe.globalBatchSize,
          .parallel = recipe.parallel,
          .balancing = recipe.balancing,
          .objective = recipe.objective,
          .lora = recipe.lora,
          .optimization = withSources(recipe.optimization),
          .memoryLimit = limit,
          .graph = graph};
}

void addConfig(CompileOptions &options, const recipe::Recipe &recipe, const fs::path &modelFolder) {
  const runtime::RunOptions &run = recipe.run;
  if (!options.graph)
    runtime::checkNeedsNoGraph(modelFolder, run);
  options.givenConfig = readModelConfig(modelFolder, run.modelOverrides);
  options.config = correctedConfig(options.givenConfig, run.modelOverrides);
  options.configPath = modelFolder / "config.json";
  const nlohmann::json published = readJsonObject(options.configPath);
  const nlohmann::json overrides = parseJson(recipe.run.modelOverrides, "model_overrides");
  for (const auto &item : overrides.items()) {
    bool isNew = !published.contains(item.key());
    if (isNew)
      options.addedKeys.push_back(item.key());
    if (isNew || published.at(item.key()) != item.value())
      options.changedKeys.push_back(item.key());
  }
}

void compileTo(const fs::path &file, const CompileOptions &options, RunsOn runsOn,
               const Instrumentation &instrumentation) {
  auto start = std::chrono::steady_clock::now();
  std::string bytes = compileArtifact(options, instrumentation);
  auto artifact = runtime::ArtifactFile::fromBytes(bytes, "the compiler's output");
  std::string obstacle;
  try {
    if (runtime::isUnfinished(*artifact))
      bytes = runtime::finishArtifact(*artifact);
  } catch (const runtime::gpu::Absent &error) {
    if (runsOn == RunsOn::ThisMachine)
      throw;
    obstacle = error.what();
  }
  std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  publishFile(file, bytes);
  fmt::print(stderr, "compiled for {} in {:.1f} s: {}\n", options.target.name, elapsed.count(),
             inspect::summarize(*artifact));
  for (const flatbuffers::String *fallback : *artifact->fallbacks())
    fmt::print(stderr, "note: {}\n", fallback->str());
  if (!obstacle.empty())
    fmt::print(stderr,
               "note: {}. Until then the artifact carries its kernels as source, which "
               "`lfc-run ARTIFACT --finish` compiles on a machine that has one\n",
               obstacle);
  const Parallelism &parallel = options.parallel;
  if (parallel.pp > 1 && (parallel.schedule == "zero-bubble" || parallel.schedule == "dualpipev") &&
      artifact->recompute()->str() != "none")
    fmt::print(stderr,
               "note: recomputing saves little under parallel.schedule={}, which keeps each "
               "matmul's operands for its weight's gradient; 1f1b does not\n",
               parallel.schedule);
}

void addOptions(CacheKey &key, const CompileOptions &options, const std::string &modelOverrides) {
  // A new option stops this binding from compiling until the key has taken it into account.
  const auto &[config, givenConfig, configPath, changedKeys, addedKeys, target, precision,
               fp8Scaling, recompute, offload, deterministic, seqLength, microBatchSize,
               choosesMicroBatch, globalBatchSize, parallel, balancing, objective, lora,
               optimization, memoryLimit, recipe, graph] = options;
  addCompilerIdentity(key);
  // lfc-run lays the stored overrides over the model's folder, so they are part of the artifact.
  for (const std::string &field :
       {config, givenConfig, modelOverrides, target.name, precision, fp8Scaling, recompute})
    key.add(field);
  for (const std::string &changed : changedKeys)
    key.add(changed);
  for (const std::string &added : addedKeys)
    key.add(added);
  key.add(fmt::format("{} {} {} {} {}", deterministic, seqLength,
                      choosesMicroBatch ? 0 : microBatchSize, globalBatchSize,
                      memoryLimit.value_or(0)));
  key.add(fmt::format("{} {}", offload.optimizer, offload.activations));
  if (target.gpu)
    key.add(fmt::format("{}", target.gpu->settings));
  if (target.host)
    key.add(target.host->cpu);
  addLayout(key, parallel);
  key.add(describe(balancing));
  key.add(graph ? "graph " + graph->text : "none");
  key.add(fmt::format("{} {} {}", static_cast<int>(objective.task), objective.packed,
                      objective.patchBudget.value_or(-1)));
  key.add(describe(objective.preference));
  key.add(lora ? describe(*lora) : "none");
  for (const std::string &field :
       {optimization.name, describe(optimization.muon), describe(optimization.rules)})
    key.add(field);
}

fs::path compileThroughCache(const CompileOptions &options, const std::string &modelOverrides,
                             RunsOn runsOn) {
  CacheKey key;
  addOptions(key, options, modelOverrides);
  fs::path file = cacheFolder("artifacts") / (key.name() + ".lfc");
  if (!isFinishedArtifact(file))
    compileTo(file, options, runsOn);
  return file;
}

} // namespace lfc::driver
