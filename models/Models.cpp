#include "models/Models.h"

#include "models/blocks/Heads.h"
#include "models/families/Families.h"

using namespace mlir;

namespace lfc::models {
namespace {

/// Keys that mean nothing to training, and that a user may still want in a checkpoint's config.
constexpr std::array<StringLiteral, 9> passedThroughKeys = {
    "architectures", "bos_token_id", "dtype",     "eos_token_id",  "max_position_embeddings",
    "pad_token_id",  "torch_dtype",  "use_cache", "pretraining_tp"};

void checkBalancing(ModuleOp module, const Balancing &balancing) {
  bool hasExperts =
      module.walk([](graph::ExpertsOp) { return WalkResult::interrupt(); }).wasInterrupted();
  bool hasBias =
      llvm::any_of(module.getOps<graph::ParameterOp>(), [](graph::ParameterOp parameter) {
        return parameter.getBalancingRate().has_value();
      });
  bool predicts = module
                      .walk([](graph::ReportOp report) {
                        return report.getOutput() == "mtp_loss" ? WalkResult::interrupt()
                                                                : WalkResult::advance();
                      })
                      .wasInterrupted();
  auto check = [](StringRef key, double value, bool suits, StringRef what) {
    if (value != 0 && !suits)
      throw ConfigError("moe.{0} is {1}, but this model has no {2}; leave the key out", key,
                        asWritten(value), what);
  };
  check("balance_loss", balancing.balanceLoss.value_or(0), hasExperts, "experts");
  check("z_loss", balancing.zLoss, hasExperts, "experts");
  check("bias_update_rate", balancing.biasUpdateRate.value_or(0), hasBias, "correction bias");
  check("orthogonality_loss", balancing.orthogonalityLoss, hasExperts, "experts");
  check("capacity_factor", balancing.capacityFactor, hasExperts, "experts");
  check("mtp_loss", balancing.mtpLoss, predicts, "layer for multi-token prediction");
}

/// The runtime widens FP8 weights that have a scale for each block, so they change no graph.
void checkQuantization(Config &config) {
  if (!config.has("quantization_config"))
    return;
  Config quantization = config.object("quantization_config");
  quantization.choice("quant_method", "", {"fp8"});
  quantization.refuseUnless("fmt", "e4m3");
  quantization.refuseUnless("activation_scheme", "dynamic");
  if (!quantization.has("weight_block_size"))
    throw ConfigError("quantization_config has no weight_block_size, but lfc reads FP8 only with a "
                      "scale for each block; use weights that are not quantized");
}

ModelFacts build(ModuleOp module, Config &config, BatchShape batch, const Balancing &balancing,
                 const Objective &objective) {
  auto names = llvm::map_to_vector(families(), [](Family f) -> StringRef { return f.modelType; });
  const Family &family =
      families()[llvm::find(names, config.choice("model_type", "", names)) - names.begin()];

  checkQuantization(config);
  config.refuseUnless("is_causal", true);
  config.refuseUnless("is_encoder_decoder", false);
  config.refuseUnless("add_cross_attention", false);
  config.refuseUnless("use_bidirectional_attention", false);
  config.refuseUnless("attention_chunk_size", nullptr);
  config.refuseUnless("per_layer_config", llvm::json::Object());
  config.refuseUnless("pruned_heads", llvm::json::Object());

  auto add = [&](ModelBuilder::Mode mode) {
    ModelBuilder builder(module, batch, mode, balancing, objective);
    ModelFacts facts = family.build(builder, config);
    for (StringRef cap : {"attn_logit_softcapping", "final_logit_softcapping"})
      if (!config.wasRead(cap))
        config.refuseUnless(cap, nullptr);
    if (objective.patchBudget.value_or(0) > 0 && !facts.images)
      throw ConfigError("{0}, but a {1} model takes no images",
                        objective.task == Task::Generate ? "--patches is given"
                                                         : "data.patch_budget is set",
                        StringRef(family.modelType));
    return facts;
  };
  using enum ModelBuilder::Mode;
  if (objective.task == Task::Generate) {
    add(Prefill);
    add(Score);
    ModelFacts facts = add(Decode);
    if (facts.images)
      add(Encode);
    return facts;
  }
  add(Train);
  checkBalancing(module, balancing);
  ModelFacts facts = add(Evaluate);
  if (objective.task == Task::Reward)
    noteRewardHead(config, facts);
  return facts;
}

} // namespace

llvm::Expected<ModelFacts> buildModel(ModuleOp module, StringRef configJson, BatchShape batch,
                                      Overrides overrides, Balancing balancing,
                                      const Objective &objective, nlohmann::json *used) {
  llvm::Expected<llvm::json::Value> parsed = llvm::json::parse(configJson);
  if (!parsed)
    return parsed.takeError();
  if (!parsed->getAsObject())
    return llvm::createStringError("it must hold a JSON object");
  module.getContext()->loadDialect<graph::GraphDialect>();
  try {
    Config config(std::move(*parsed->getAsObject()), "", used);
    for (const std::string &key : overrides.changed)
      config.markOverridden(key);
    if (objective.task != Task::Pretrain && !balancing.biasUpdateRate)
      balancing.biasUpdateRate = 0;
    ModelFacts facts = build(module, config, batch, balancing, objective);
    for (const std::string &key : overrides.changed)
      // Clearing one key to set the other is a sound way to move from an old form to a new one.
      if (std::string winner = config.hiderOf(key);
          !winner.empty() && !(config.isNull(key) && llvm::is_contained(overrides.changed, winner)))
        throw ConfigError("model_overrides sets {0}, but this config also has {1}, which takes "
                          "precedence; override that instead",
                          key, winner);
    for (const std::string &key : overrides.added)
      if (!config.wasRead(key) && !llvm::is_contained(passedThroughKeys, key))
        throw ConfigError("model_overrides sets {0}, which is not in this file and means nothing "
                          "to this model_type; check its spelling",
                          key);
    return facts;
  } catch (const ConfigError &error) {
    return llvm::createStringError(error.what());
  }
}

} // namespace lfc::models
