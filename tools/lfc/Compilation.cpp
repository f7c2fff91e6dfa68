#include "tools/lfc/Compilation.h"

#include "passes/optimizer/DescribeRules.h"
#include "runtime/device/gpu/Finish.h"
#include "runtime/device/gpu/base/GpuInfo.h"
#include "runtime/support/Json.h"
#include "runtime/support/Units.h"
#include "runtime/train/Train.h"
#include "tools/lfc/Model.h"
#include "tools/lfc/Tracing.h"
#include "tools/lib/compiler/ModelConfig.h"
#include "tools/lib/report/inspect/Facts.h"

#include <fmt/ranges.h>
#include <link.h>
#include <nlohmann/json.hpp>

namespace lfc::driver {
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

void addConfig(CompileOptions &options, const recipe::Recipe &recipe, const fs::path &modelFolder) {
  const runtime::RunOptions &run = recipe.run;
  if (!options.graph)
    runtime::checkNeedsNoGraph(modelFolder, run);
  options.givenConfig = readModelConfig(modelFolder, run.modelOverrides);
  options.config = correctedConfig(options.givenConfig, run.modelOverrides);
  options.configPath = modelFolder / "config.json";
  const json published = readJsonObject(options.configPath);
  const json overrides = parseJson(recipe.run.modelOverrides, "model_overrides");
  for (const auto &item : overrides.items()) {
    bool isNew = !published.contains(item.key());
    if (isNew)
      options.addedKeys.push_back(item.key());
    if (isNew || published.at(item.key()) != item.value())
      options.changedKeys.push_back(item.key());
  }
  addTraces(options, recipe, modelFolder);
  if (options.objective.task != models::Task::Distill)
    return;
  const fs::path teacher = Model::teacherOf(recipe).folder();
  runtime::checkNeedsNoGraph(teacher);
  checkCodeMayRun(teacher, recipe);
  options.givenTeacherConfig = readModelConfig(teacher, "{}");
  options.teacherConfig = correctedConfig(options.givenTeacherConfig, "{}");
  options.traces.teacher = traceModel(options.teacherConfig, recipe, teacher);
}

void compileTo(const fs::path &file, const CompileOptions &options, RunsOn runsOn,
               const Instrumentation &instrumentation) {
  auto start = Clock::now();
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
  double seconds = secondsSince(start);
  publishFile(file, bytes);
  fmt::print(stderr, "compiled for {} in {:.1f} s: {}\n", options.target.name, seconds,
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
  // A new key stops these bindings from compiling until the hash has taken it into account.
  const auto &[precision, fp8Scaling, recompute, kernels, offload, deterministic, seqLength,
               microBatchSize, choosesMicroBatch, globalBatchSize, samplingBatchSize, parallel,
               balancing, objective, lora, optimization] =
      static_cast<const CompileKeys &>(options);
  const auto &[dp, zero, tp, sequence, tpY, tpSlices, pp, schedule, chunks, layers, cp, cpMode,
               cpWindow, ep, epReserve] = parallel;
  auto add = [&](const auto &...fields) { (key.add(fmt::format("{}", fields)), ...); };
  addCompilerIdentity(key);
  // lfc-run lays the stored overrides over the model's folder, so they are part of the artifact.
  add(options.config, options.givenConfig, modelOverrides, options.changedKeys, options.addedKeys,
      options.graph ? "graph " + options.graph->text : "none", options.memoryLimit.value_or(0));
  add(options.traces.model, options.traces.loss, options.traces.teacher,
      options.givenTeacherConfig);
  add(options.target.name, options.target.host ? options.target.host->cpu : "");
  if (options.target.gpu)
    add(options.target.gpu->settings);
  add(precision, fp8Scaling, recompute, kernels, offload.optimizer, offload.activations,
      deterministic, seqLength, choosesMicroBatch ? 0 : microBatchSize, globalBatchSize,
      samplingBatchSize);
  add(dp, zero, tp, sequence, tpY, tpSlices, pp, schedule, chunks, layers, cp, cpMode, cpWindow, ep,
      epReserve.value_or(-1));
  add(static_cast<int>(objective.task), objective.packed, objective.patchBudget.value_or(-1),
      objective.rewinds, describeLoss(objective), recipe::describe(balancing),
      lora ? describe(*lora) : "none");
  const auto &[optimizer, muon, rules, packsState] = optimization;
  add(optimizer, describe(muon), describe(rules), packsState);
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
