#include "models/Models.h"

#include "models/families/Families.h"

using namespace mlir;

namespace lfc::models {
namespace {

struct Family {
  StringLiteral modelType;
  ModelFacts (*build)(ModelBuilder &, Config &);
};

constexpr std::array<Family, 5> families = {{{"gpt2", buildGpt2},
                                             {"llama", buildLlama},
                                             {"mistral", buildMistral},
                                             {"qwen2", buildQwen2},
                                             {"qwen3", buildQwen3}}};

/// Keys that mean nothing to training, and that a user may still want in a checkpoint's config.
constexpr std::array<StringLiteral, 9> passedThroughKeys = {
    "architectures", "bos_token_id", "dtype",     "eos_token_id",  "max_position_embeddings",
    "pad_token_id",  "torch_dtype",  "use_cache", "pretraining_tp"};

ModelFacts build(ModuleOp module, Config &config, BatchShape batch) {
  auto names = llvm::map_to_vector(families, [](Family f) -> StringRef { return f.modelType; });
  const Family &family =
      families[llvm::find(names, config.choice("model_type", "", names)) - names.begin()];

  config.refuseUnless("quantization_config", nullptr);
  config.refuseUnless("is_causal", true);
  config.refuseUnless("is_encoder_decoder", false);
  config.refuseUnless("add_cross_attention", false);
  config.refuseUnless("attn_logit_softcapping", nullptr);
  config.refuseUnless("final_logit_softcapping", nullptr);
  config.refuseUnless("attention_chunk_size", nullptr);
  config.refuseUnless("per_layer_config", llvm::json::Object());
  config.refuseUnless("pruned_heads", llvm::json::Object());

  ModelBuilder training(module, batch, ModelBuilder::Mode::Train);
  family.build(training, config);
  ModelBuilder evaluation(module, batch, ModelBuilder::Mode::Evaluate);
  return family.build(evaluation, config);
}

} // namespace

llvm::Expected<ModelFacts> buildModel(ModuleOp module, StringRef configJson, BatchShape batch,
                                      Overrides overrides) {
  llvm::Expected<llvm::json::Value> parsed = llvm::json::parse(configJson);
  if (!parsed)
    return parsed.takeError();
  if (!parsed->getAsObject())
    return llvm::createStringError("it must hold a JSON object");
  module.getContext()->loadDialect<graph::GraphDialect>();
  try {
    Config config(std::move(*parsed->getAsObject()));
    ModelFacts facts = build(module, config, batch);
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
