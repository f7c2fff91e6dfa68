#include "models/Models.h"

#include "models/families/Families.h"
#include "models/imported/ImportedModel.h"
#include "models/objectives/Objectives.h"

using namespace mlir;

namespace lfc::models {
namespace {

/// Keys that mean nothing to training, and that a user may still want in a checkpoint's config.
constexpr std::array<StringLiteral, 9> passedThroughKeys = {
    "architectures", "bos_token_id", "dtype",     "eos_token_id",  "max_position_embeddings",
    "pad_token_id",  "torch_dtype",  "use_cache", "pretraining_tp"};

void checkBalancing(ModuleOp module, const Balancing &balancing) {
  auto train = module.lookupSymbol<func::FuncOp>("train");
  bool hasExperts = !train.getOps<graph::ExpertsOp>().empty();
  bool hasBias =
      llvm::any_of(module.getOps<graph::ParameterOp>(), [](graph::ParameterOp parameter) {
        return parameter.getBalancingRate() && cast<StringAttr>(parameter.getAxes()[0]) == "scores";
      });
  bool predicts = llvm::any_of(train.getOps<graph::ReportOp>(),
                               [](graph::ReportOp op) { return op.getOutput() == "mtp_loss"; });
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

/// The runtime widens FP8 and MXFP4 weights by their scales, so they change no op. Returns the
/// method, if there is one.
std::string readQuantization(Config &config) {
  if (!config.has("quantization_config"))
    return "";
  Config quantization = config.object("quantization_config");
  std::string method = quantization.choice("quant_method", "", {"fp8", "mxfp4"});
  quantization.choice("fmt", "e4m3", {"e4m3", "float8_e4m3fn"});
  quantization.choice("activation_scheme", "dynamic", {"dynamic", "static"});
  return method;
}

/// MXFP4 files have the experts' matrices in it, and nothing else.
std::vector<std::string> expertsIn(ModuleOp module) {
  std::vector<std::string> names;
  for (auto parameter : module.getOps<graph::ParameterOp>())
    if (cast<graph::SegmentAttr>(parameter.getSegments()[0]).getMatrices())
      names.push_back(parameter.getSymName().str());
  return names;
}

void addObjective(ModelBuilder &b, const ModelOutput &model, Config &config,
                  const nlohmann::json &loss) {
  switch (b.objective.task) {
  case Task::Pretrain:
  case Task::Sft:
    return addNextTokenLoss(b, model, loss);
  case Task::Dpo:
    return addDpoLoss(b, model);
  case Task::Reward:
    return addRewardLoss(b, model, config);
  case Task::Generate:
    return addGenerationOutputs(b, model);
  }
}

const Family &familyOf(Config &config) {
  auto names = llvm::map_to_vector(families(), [](Family f) -> StringRef { return f.modelType; });
  return *findFamily(config.choice("model_type", "", names));
}

/// Refuses the settings that transformers applies to any model, unless the family has taken them.
ModelOutput buildNative(ModelBuilder &b, Config &config) {
  const Family &family = familyOf(config);
  config.refuseUnless("is_causal", true);
  config.refuseUnless("is_encoder_decoder", false);
  config.refuseUnless("add_cross_attention", false);
  config.refuseUnless("pruned_heads", nlohmann::json::object());
  ModelOutput model = family.build(b, config);
  auto refuseUnlessRead = [&](StringRef key, const nlohmann::json &neutral) {
    if (!config.wasRead(key))
      config.refuseUnless(key, neutral);
  };
  for (StringRef key :
       {"attention_chunk_size", "attn_logit_softcapping", "final_logit_softcapping"})
    refuseUnlessRead(key, nullptr);
  refuseUnlessRead("use_bidirectional_attention", false);
  refuseUnlessRead("per_layer_config", nlohmann::json::object());
  return model;
}

ModelFacts build(ModuleOp module, Config &config, BatchShape batch, const Balancing &balancing,
                 const Objective &objective, const Traces &traces) {
  auto parse = [](const std::string &text) {
    return text.empty() ? nlohmann::json() : nlohmann::json::parse(text);
  };
  const nlohmann::json imported = parse(traces.model), loss = parse(traces.loss);
  const std::string kind =
      imported.is_null() ? "a " + std::string(familyOf(config).modelType) : "an imported";
  const std::string quantization = readQuantization(config);

  auto add = [&](ModelBuilder::Mode mode) {
    ModelBuilder builder(module, batch, mode, balancing, objective);
    addObjective(builder,
                 imported.is_null() ? buildNative(builder, config)
                                    : buildImported(builder, config, imported),
                 config, loss);
    if (objective.patchBudget.value_or(0) > 0 && !builder.facts.images)
      throw ConfigError("{0}, but {1} model takes no images",
                        objective.task == Task::Generate ? "--patches is given"
                                                         : "data.patch_budget is set",
                        kind);
    return builder.facts;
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
  // Not in generating, which would decode all experts for each token.
  if (quantization == "mxfp4" || (quantization == "fp8" && config.equals("expert_dtype", "fp4")))
    facts.inMxfp4 = expertsIn(module);
  return facts;
}

} // namespace

llvm::Expected<ModelFacts> buildModel(ModuleOp module, StringRef configJson, BatchShape batch,
                                      Overrides overrides, Balancing balancing,
                                      const Objective &objective, const Traces &traces,
                                      nlohmann::json *used) {
  auto parsed = nlohmann::json::parse(configJson, nullptr, /*allow_exceptions=*/false);
  if (!parsed.is_object())
    return llvm::createStringError("it must hold a JSON object");
  module.getContext()->loadDialect<graph::GraphDialect>();
  try {
    Config config(std::move(parsed), "", used);
    for (const std::string &key : overrides.changed)
      config.markOverridden(key);
    if (objective.task != Task::Pretrain && !balancing.biasUpdateRate)
      balancing.biasUpdateRate = 0;
    ModelFacts facts = build(module, config, batch, balancing, objective, traces);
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
