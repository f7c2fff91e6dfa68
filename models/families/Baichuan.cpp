#include "models/families/Common.h"

namespace lfc::models {
namespace {

/// The makers give each size and generation its own code under one model_type, and no key names it.
/// `known` is the trait of the published model that the config matches. Failing one, `key` says.
bool readTrait(Config &config, llvm::StringRef key, std::optional<bool> known, llvm::StringRef size,
               llvm::StringRef meaning) {
  if (known)
    config.refuseUnless(key, *known);
  else if (!config.has(key))
    throw ConfigError("{0} is that of no published Baichuan, so nothing says {1}; set "
                      "model_overrides.{2} to true or false",
                      size, meaning, key);
  return config.flag(key, known.value_or(false));
}

} // namespace

ModelOutput buildBaichuan(ModelBuilder &b, Config &config) {
  const int64_t hidden = config.width("hidden_size", 4096);
  const int64_t vocabulary = config.size("vocab_size", 125696);
  const bool isLarge = hidden == 5120;
  const bool isSecond = config.has("z_loss_weight") || vocabulary == 125696;
  const bool alibi = readTrait(
      config, "alibi", isLarge || hidden == 4096 ? std::optional(isLarge) : std::nullopt,
      llvm::formatv("hidden_size {0}", hidden).str(), "whether it has ALiBi, as 13B has, or RoPE");
  const bool normsHead = readTrait(
      config, "norm_head", isSecond || vocabulary == 64000 ? std::optional(isSecond) : std::nullopt,
      llvm::formatv("vocab_size {0}", vocabulary).str(),
      "whether its head is normalised, as Baichuan 2's is");
  config.refuseUnless("z_loss_weight", 0);

  LayerStack stack(b, config, {.depth = isLarge ? 40 : 32});
  Attention attention(stack, {.heads = isLarge ? 40 : 32,
                              .positions = alibi ? Positions::Alibi : Positions::Rope,
                              .rope = {.dialect = RopeSettings::Dialect::Fixed},
                              .form = Qkv::Fused,
                              .qkv = ".W_pack",
                              .keys = {.kvHeads = "", .headSize = ""}});
  Mlp mlp(stack, {.width = isLarge ? 13696 : 11008});
  stack.assign({&attention, &mlp});
  return buildDecoder(stack,
                      {.vocabulary = 125696, .paddingToken = 0, .head = {.unitRows = normsHead}});
}

} // namespace lfc::models
