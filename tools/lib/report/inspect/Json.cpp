#include "runtime/artifact/Objectives.h"
#include "runtime/weights/TensorTable.h"
#include "tools/lib/report/inspect/Inspect.h"

#include <nlohmann/json.hpp>

namespace lfc::inspect {
namespace {

using Json = nlohmann::ordered_json;

Json memoryAsJson(const schema::Program &program) {
  Json memory = Json::object();
  for (const schema::MemoryUse *use : *program.memory())
    memory[use->kind()->str()] = use->bytes();
  return memory;
}

Json callsAsJson(const StepCommands &commands) {
  return {{"gemm", commands.runsOf(Operation::Gemm)},
          {"grouped_gemm", commands.runsOf(Operation::GroupedGemm)},
          {"attention", commands.runsOf(Operation::Attention)},
          {"attention_grad", commands.runsOf(Operation::AttentionGrad)}};
}

Json rankAsJson(const RankFacts &rank) {
  Json sent = Json::array(), alive = Json::array();
  for (const auto &[channel, kind, bytes, axes] : rank.traffic)
    sent.push_back({{"channel", channel}, {"kind", kind}, {"axes", axes}, {"bytes", bytes}});
  for (const auto &[kind, madeBy, betweenTasks, tensors, bytes] : rank.atPeak)
    alive.push_back({{"kind", kind},
                     {"made_by", madeBy},
                     {"between_tasks", betweenTasks},
                     {"tensors", tensors},
                     {"bytes", bytes}});
  return {{"peak_bytes", rank.program.arena_bytes()},
          {"memory", memoryAsJson(rank.program)},
          {"communicator_bytes", rank.program.communicator_bytes()},
          {"host_bytes", rank.program.host_bytes()},
          {"copied_bytes", rank.commands.copiedBytes},
          {"peak_at", rank.peakPlace},
          {"alive_at_peak", alive},
          {"flops", rank.commands.flops},
          {"kernel_launches", rank.commands.runsOf(Operation::Launch)},
          {"library_calls", callsAsJson(rank.commands)},
          {"traffic", sent}};
}

Json predictionAsJson(const Facts &facts) {
  Json parts = Json::object();
  for (const auto &[part, seconds] : facts.spending())
    parts[part == "matmuls" ? "products" : part] = seconds;
  return {{"step_seconds", facts.prediction.stepSeconds()},
          {"tokens_per_second", facts.tokensPerSecond},
          {"utilisation", facts.mfu ? Json(*facts.mfu) : Json()},
          {"seconds", parts},
          {"assumptions", facts.assumptions},
          {"cluster", facts.cluster.resolved.values}};
}

} // namespace

std::string describeAsJson(const Facts &facts) {
  const schema::Artifact &artifact = facts.artifact;
  const StepCommands &commands = facts.commands;
  Json mesh = Json::array(), pipelineRanks = Json::array(), fallbacks = Json::array();
  for (const schema::MeshAxis *axis : *artifact.mesh())
    mesh.push_back({{"name", axis->name()->str()}, {"size", axis->size()}});
  for (const RankFacts &rank : facts.ranks)
    pipelineRanks.push_back(rankAsJson(rank));
  for (const flatbuffers::String *fallback : *artifact.fallbacks())
    fallbacks.push_back(fallback->str());
  Json description = {
      {"model_type", facts.modelType},
      {"parameters", facts.parameters},
      {"adapter_parameters",
       artifact.adapter() ? runtime::masterWeights(artifact).elementCount() : 0},
      {"task", taskName(artifact.objective())},
      {"target", artifact.target()->name()->str()},
      {"ranks", facts.devices},
      {"mesh", mesh},
      {"precision", artifact.precision()->str()},
      {"recompute", artifact.recompute()->str()},
      {"deterministic", artifact.deterministic()},
      {"seq_length", artifact.seq_length()},
      {"micro_batch_size", artifact.micro_batch_size()},
      {"global_batch_size", artifact.global_batch_size()},
      {"step_flops", artifact.step_flops()},
      {"peak_bytes", facts.fullest().program.arena_bytes()},
      {"memory", memoryAsJson(facts.fullest().program)},
      {"host_bytes", facts.hostBytes},
      {"checkpoint_bytes", facts.checkpointBytes},
      {"predicted", predictionAsJson(facts)},
      {"pipeline_ranks", pipelineRanks},
      {"idle_share", facts.idleShare},
      {"expert_reserve", commands.expertReserve ? Json(*commands.expertReserve) : Json()},
      {"further_rounds", commands.runsOf(Operation::Repeat) > 0},
      {"kernels", artifact.kernels()->size()},
      {"kernel_launches", commands.runsOf(Operation::Launch)},
      {"kernel_bytes", commands.kernelBytes},
      {"library_calls", callsAsJson(commands)},
      {"groups", groupsAsJson(artifact)},
      {"muon", muonAsJson(artifact)},
      {"fallbacks", fallbacks},
      {"compiler_version", artifact.compiler_version()->str()},
      {"recipe", artifact.recipe()->str()},
  };
  if (const std::optional<costs::DecodeStep> &decode = facts.prediction.decode)
    description["sampling"] = {{"sequences", artifact.generation()->sequences()},
                               {"cache_bytes", artifact.generation()->cache_bytes()},
                               {"decode_bytes", static_cast<uint64_t>(decode->bytes)},
                               {"decode_seconds", decode->seconds}};
  return description.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

} // namespace lfc::inspect
