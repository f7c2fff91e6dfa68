#include "tools/lib/compiler/Stages.h"

#include "passes/optimizer/DescribeRules.h"
#include "tools/lib/compiler/ModelConfig.h"
#include "tools/lib/compiler/RecomputeSearch.h"

#include <fmt/ranges.h>

namespace lfc {

std::string describe(const Lora &lora) {
  const auto &[rank, alpha, targets, dropout, nf4, localLayers, localLr, localLrRatio, tokens] =
      lora;
  std::set<std::string> sorted(targets.begin(), targets.end());
  return fmt::format("{{rank: {}, alpha: {}, targets: {}, dropout: {}, base: {}{}{}}}", rank, alpha,
                     targets.empty() ? "all-linear" : fmt::format("[{}]", fmt::join(sorted, ", ")),
                     dropout, nf4 ? "nf4" : "none",
                     localLayers == 0
                         ? ""
                         : fmt::format(", local_layers: {}, local_lr: {}, local_lr_ratio: {}",
                                       localLayers, localLr, localLrRatio),
                     tokens.empty() ? "" : fmt::format(", tokens: {}", tokens));
}

std::string describe(const models::Preference &preference) {
  const auto &[beta, loss, labelSmoothing, sftLoss, margin, dropout] = preference;
  return fmt::format("{{beta: {}, loss: {}, label_smoothing: {}, sft_loss: {}, margin: {}{}}}",
                     beta, loss, labelSmoothing, sftLoss, margin,
                     dropout ? "" : ", dropout: false");
}

std::string describeLoss(const models::Objective &objective) {
  const auto &[generations, maxTokens, iterations] = objective.rollouts;
  if (objective.task == models::Task::Grpo) {
    const auto &[loss, weighsSequences, beta] = objective.policy;
    return fmt::format(
        "{{generations: {}, max_tokens: {}, loss: {}, importance: {}, iterations: {}, "
        "beta: {}}}",
        generations, maxTokens, loss, weighsSequences ? "sequence" : "token", iterations, beta);
  }
  if (objective.task == models::Task::Distill) {
    const auto &[beta, onPolicy] = objective.distillation;
    return fmt::format("{{beta: {}, on_policy: {}{}}}", beta, onPolicy,
                       onPolicy ? fmt::format(", max_tokens: {}", maxTokens) : "");
  }
  return objective.task == models::Task::Dpo ? describe(objective.preference) : "";
}

schema::ArtifactT describeArtifact(const CompileOptions &options,
                                   const passes::PipelineOptions &pipeline,
                                   const ModelTraits &traits) {
  schema::ArtifactT artifact;
  artifact.compiler_version = LFC_VERSION;
  artifact.recipe = options.recipe;
  artifact.precision = !pipeline.fp8.scaling.empty() ? "fp8" : pipeline.bf16 ? "bf16" : "f32";
  artifact.recompute = describe(pipeline.recompute);
  artifact.deterministic = options.deterministic;
  artifact.seq_length = options.seqLength;
  artifact.micro_batch_size = options.microBatchSize;
  artifact.global_batch_size = options.globalBatchSize;
  artifact.batching = describeBatching(options, traits);

  const Optimization &optimization = pipeline.optimization;
  artifact.optimizer = std::make_unique<schema::OptimizerT>();
  artifact.optimizer->name = optimization.name;
  artifact.optimizer->groups = describe(optimization.rules);
  artifact.optimizer->muon = describe(optimization.muon);
  artifact.optimizer->ns_steps = optimization.muon.steps;
  artifact.model = std::make_unique<schema::ModelT>();
  describeConfig(*artifact.model, options);
  if (options.graph)
    artifact.model->graph = options.graph->text;

  const models::Objective &objective = options.objective;
  artifact.objective = static_cast<schema::Objective>(objective.task);
  artifact.packed = objective.packed;
  artifact.loss_settings = describeLoss(objective);
  artifact.averages_tokens =
      objective.task == models::Task::Dpo && objective.preference.averagesTokens();
  if (const models::BatchShape shape = batchShapeOf(options, traits); shape.sequences > 0) {
    artifact.generation = std::make_unique<schema::GenerationT>();
    artifact.generation->sequences = shape.sequences;
    artifact.generation->chunk_length = shape.chunk;
  }
  if (objective.samples() && artifact.generation) {
    artifact.rollouts = std::make_unique<schema::RolloutsT>();
    artifact.rollouts->generations = objective.rollouts.generations;
    artifact.rollouts->max_tokens = objective.rollouts.maxTokens;
    artifact.rollouts->iterations = objective.rollouts.iterations;
    // A router's losses and statistics go by all tokens.
    artifact.rollouts->skips_ties =
        objective.task == models::Task::Grpo && objective.policy.beta == 0 && !traits.hasExperts;
  }
  if (objective.task == models::Task::Distill) {
    artifact.teacher = std::make_unique<schema::ModelT>();
    describeConfig(*artifact.teacher, options.givenTeacherConfig, options.teacherConfig);
  }
  if (const std::optional<Lora> &lora = options.lora) {
    artifact.adapter = std::make_unique<schema::AdapterT>();
    *artifact.adapter = {{},
                         static_cast<uint64_t>(lora->rank),
                         lora->alpha,
                         lora->dropout,
                         lora->targets,
                         describe(*lora),
                         traits.isInputMajor,
                         lora->tokens};
  }
  return artifact;
}

} // namespace lfc
