#include "tools/lib/report/inspect/Facts.h"

#include "runtime/artifact/Mesh.h"
#include "runtime/artifact/Objectives.h"
#include "runtime/checkpoint/Checkpoint.h"
#include "runtime/profile/Describe.h"
#include "runtime/support/Json.h"
#include "tools/lib/planner/costs/Step.h"
#include "tools/lib/report/pages/Figures.h"

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

namespace lfc::inspect {
using pages::formatBytes;
using pages::withCommas;
namespace {

/// Those that full training would update.
runtime::TensorTable modelParameters(const schema::Artifact &artifact) {
  bool hasBase = artifact.adapter() || artifact.objective() == schema::Objective::Generate;
  return hasBase ? runtime::modelWeights(artifact) : runtime::trainedWeights(artifact);
}

void countCommands(const schema::Program &program, StepCommands &counts) {
  costs::forEachStepCommand(program, [&](const schema::Command &command, uint64_t runs) {
    if (const schema::Replacement *replacement = costs::preferredFor(command)) {
      const auto &choices = *replacement->choices(); // of which a sketch has none
      counts.runs[schema::Operation::Launch] +=
          runs * (choices.size() > 0 ? choices[0]->launches()->size() : 1);
      counts.flops += replacement->flops() * static_cast<double>(runs);
      return;
    }
    counts.runs[command.operation_type()] += runs;
    counts.flops += command.flops() * static_cast<double>(runs);
    counts.kernelBytes += command.bytes() * runs;
    if (const schema::Copy *copy = command.operation_as_Copy())
      counts.copiedBytes += copy->source()->bytes() * runs;
    if (const schema::Routes *routes = command.operation_as_Routes()) {
      double reserve = double(routes->capacity()) / double(routes->rows());
      counts.expertReserve = std::min(reserve, counts.expertReserve.value_or(reserve));
    }
  });
}

uint64_t mostOf(const schema::Artifact &artifact, uint64_t (schema::Program::*bytes)() const) {
  uint64_t most = 0;
  for (const schema::Program *program : *artifact.programs())
    most = std::max(most, (program->*bytes)());
  return most;
}

std::string modelTypeOf(const schema::Artifact &artifact) {
  auto config = parseJson(artifact.model()->config()->string_view(), "the artifact's config");
  return config.contains("model_type") && config["model_type"].is_string()
             ? config["model_type"].get<std::string>()
             : "unknown";
}

/// Such as `8 ranks: pp 2 x dp 4`.
std::string describeRanks(const schema::Artifact &artifact) {
  std::vector<std::string> axes;
  for (const schema::MeshAxis *axis : *artifact.mesh())
    if (axis->size() > 1)
      axes.push_back(fmt::format("{} {}", axis->name()->str(), axis->size()));
  if (axes.empty())
    return "1 rank";
  return fmt::format("{} ranks: {}", withCommas(runtime::rankCount(artifact)),
                     fmt::join(axes, " x "));
}

void describePeak(const schema::Artifact &artifact, const schema::Peak &peak, RankFacts &rank) {
  auto nameOf = [&](uint32_t location) {
    std::string name = artifact.locations()->Get(location)->str();
    return name.empty() ? "the step's own bookkeeping" : name;
  };
  const schema::Task &task = *rank.program.tasks()->Get(peak.task());
  const schema::Command &command = *task.commands()->Get(peak.command());
  rank.peakPlace =
      fmt::format("{}, in {}", nameOf(command.location()),
                  flatbuffers::GetStringView(task.parts()).empty() ? "task " + task.name()->str()
                  : command.phase() == schema::Phase::Forward      ? "the forward pass"
                                                                   : "the backward pass");
  std::map<std::tuple<std::string, std::string, bool>, Holding> merged;
  for (const schema::Holding *part : *peak.holdings()) {
    Holding own{part->kind()->str(), runtime::inAnyLayer(nameOf(part->location())),
                part->between_tasks()};
    Holding &all = merged.try_emplace({own.kind, own.madeBy, own.betweenTasks}, own).first->second;
    all.tensors += part->tensors();
    all.bytes += part->bytes();
  }
  for (auto &[key, holding] : merged)
    rank.atPeak.push_back(std::move(holding));
  std::ranges::sort(rank.atPeak, [](const Holding &a, const Holding &b) {
    return std::tie(b.bytes, a.madeBy) < std::tie(a.bytes, b.madeBy);
  });
}

} // namespace

Facts::Facts(const schema::Artifact &artifact, const costs::ClusterFile &file)
    : artifact(artifact), modelType(modelTypeOf(artifact)), devices(runtime::rankCount(artifact)),
      parameters(modelParameters(artifact).elementCount()),
      hostBytes(mostOf(artifact, &schema::Program::host_bytes)),
      checkpointBytes(runtime::checkpointBytes(artifact)), idleShare(costs::idleShare(artifact)),
      cluster(costs::Hardware::of(*artifact.target()), file, devices),
      prediction(costs::predictStep(artifact, cluster)),
      assumptions(costs::assumptionsOf(artifact, cluster, prediction)) {
  for (const schema::Program *program : *artifact.programs()) {
    RankFacts &rank = ranks.emplace_back(
        RankFacts{.program = *program, .traffic = costs::stepTraffic(artifact, ranks.size())});
    countCommands(*program, rank.commands);
    countCommands(*program, commands);
    if (const schema::Peak *peak = program->peak())
      describePeak(artifact, *peak, rank);
    if (program->arena_bytes() > fullest().program.arena_bytes())
      fullestRank = ranks.size() - 1;
  }
  bool decodes = artifact.objective() == schema::Objective::Generate;
  tokensPerSecond =
      static_cast<double>(artifact.global_batch_size() * sideCount(artifact.objective())) *
      static_cast<double>(decodes ? 1 : artifact.seq_length()) / prediction.stepSeconds();
  if (double peak = artifact.target()->peak_flops(); peak > 0)
    mfu = artifact.step_flops() / (peak * devices * prediction.stepSeconds());
}

LabelledValues Facts::setting() const {
  return {{"model", fmt::format("{}, {} parameters in {} tensors", modelType,
                                withCommas(parameters), modelParameters(artifact).entries.size())},
          {"target", artifact.target()->name()->str() + ", " + describeRanks(artifact)},
          {"precision", artifact.precision()->str()},
          {"recompute", artifact.recompute()->str()},
          {"step", fmt::format("{} sequences of {} tokens, in micro-batches of {}; {:.3g} FLOP",
                               artifact.global_batch_size(), artifact.seq_length(),
                               artifact.micro_batch_size(), artifact.step_flops())},
          {"checkpoint", formatBytes(checkpointBytes)}};
}

LabelledValues Facts::contents() const {
  using enum Operation;
  LabelledValues rows;
  if (commands.expertReserve)
    rows.emplace_back("expert reserve",
                      fmt::format("{:.3g} x an even load, {}", *commands.expertReserve,
                                  commands.runsOf(Repeat) > 0 ? "and further rounds for more"
                                                              : "which holds any routing"));
  if (const std::optional<costs::DecodeStep> &decode = prediction.decode) {
    const schema::Generation &generation = *artifact.generation();
    rows.emplace_back("sampling",
                      fmt::format("{} sequences at a time on a replica, with {} of cache in the "
                                  "activations' place",
                                  generation.sequences(), formatBytes(generation.cache_bytes())));
    rows.emplace_back("decode step", fmt::format("moves {}, in a predicted {}",
                                                 formatBytes(static_cast<uint64_t>(decode->bytes)),
                                                 pages::formatSeconds(decode->seconds)));
  }
  std::ranges::move(groupRows(artifact), std::back_inserter(rows));
  rows.emplace_back("kernels",
                    fmt::format("{}, with {} launches that move {} a step",
                                artifact.kernels()->size(), withCommas(commands.runsOf(Launch)),
                                formatBytes(commands.kernelBytes)));
  rows.emplace_back("library calls",
                    fmt::format("{} GEMMs, {} attention forward and {} backward a step",
                                withCommas(commands.runsOf(Gemm, GroupedGemm)),
                                withCommas(commands.runsOf(Attention)),
                                withCommas(commands.runsOf(AttentionGrad))));
  if (artifact.fallbacks()->size() == 0)
    rows.emplace_back("fallbacks", "none");
  for (const flatbuffers::String *fallback : *artifact.fallbacks())
    rows.emplace_back("fallback", fallback->str());
  rows.emplace_back("compiler", artifact.compiler_version()->str());
  return rows;
}

std::vector<std::pair<std::string, double>> Facts::spending() const {
  const auto &[matmuls, attention, fallbacks, kernels, communication, idle, sampling] =
      prediction.spending;
  std::vector<std::pair<std::string, double>> parts = {
      {"matmuls", matmuls}, {"attention", attention},         {"fallbacks", fallbacks},
      {"kernels", kernels}, {"communication", communication}, {"idle", idle}};
  if (artifact.rollouts())
    parts.emplace_back("sampling", sampling);
  return parts;
}

std::string summarize(const schema::Artifact &artifact) {
  int ranks = runtime::rankCount(artifact);
  uint64_t offloaded = mostOf(artifact, &schema::Program::host_bytes);
  return fmt::format(
      "{} parameters, {}, recompute {}, {} of memory{}{}",
      withCommas(modelParameters(artifact).elementCount()), artifact.precision()->str(),
      artifact.recompute()->str(), formatBytes(mostOf(artifact, &schema::Program::arena_bytes)),
      ranks > 1 ? fmt::format(" on the fullest of {} ranks", withCommas(ranks)) : "",
      offloaded > 0 ? fmt::format(", and {} on the host", formatBytes(offloaded)) : "");
}

} // namespace lfc::inspect
