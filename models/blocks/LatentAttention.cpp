#include "models/blocks/LatentAttention.h"

using namespace lfc::graph;

namespace lfc::models {

LatentAttention::LatentAttention(const LayerStack &stack, const LatentAttentionSettings &defaults)
    : Block(stack, ".self_attn"),
      heads(config.integer("num_attention_heads", defaults.heads, 1, 4096)),
      queryRank(config.isNull("q_lora_rank") ||
                        (defaults.queryRank == 0 && !config.has("q_lora_rank"))
                    ? 0
                    : config.width("q_lora_rank", defaults.queryRank)),
      kvRank(config.width("kv_lora_rank", defaults.kvRank)),
      nopeSize(config.integer("qk_nope_head_dim", defaults.nopeSize, 1, 1024)),
      ropeSize(config.integer("qk_rope_head_dim", defaults.ropeSize, 1, 1024)),
      valueSize(config.integer("v_head_dim", defaults.valueSize.value_or(stack.hidden / heads), 1,
                               nopeSize + ropeSize)) {
  if (defaults.rotates)
    rotary = readRotary(stack, defaults.rope, ropeSize);
  if (defaults.indexer && rotary) {
    if (queryRank == 0)
      throw ConfigError("q_lora_rank is null, but the indexer reads that latent; give it a size");
    config.refuseUnless("attention_dropout", 0);
    indexer.emplace(stack, *defaults.indexer, *rotary, ropeSize);
  }
  config.choices(defaults.layerTypesKey, stack.depth,
                 {indexer ? "deepseek_sparse_attention" : "full_attention"});
  llvm::StringRef key = "num_key_value_heads";
  int64_t kvHeads = config.size(key, config.isNull(key) ? heads : defaults.kvHeads.value_or(heads));
  if (kvHeads != heads)
    throw ConfigError("{0} is {1}, but latent attention has one for each of the {2} heads", key,
                      kvHeads, heads);
}

Tensor LatentAttention::forward(const std::string &name, Tensor x, int64_t layer) {
  const LinearSettings settings{stack.stddev, bias}; // to and from the residual stream
  constexpr double epsilon = 1e-6;                   // whatever the config's
  auto expand = [&](const char *part, Tensor from, llvm::StringRef axis, int64_t first,
                    int64_t second) {
    Tensor all =
        linear(b, name + part, from, axis, {"heads", heads * (first + second)}, {stack.stddev});
    b.offerSlices(name + part + ".weight", "heads", slicesOf(0, {first, second}));
    return splitHeads(all, first + second).split(3, {first, second});
  };

  Tensor source = x;
  if (queryRank > 0) {
    source = linear(b, name + ".q_a_proj", x, "hidden", {"latent", queryRank}, settings);
    source = rmsNorm(b, name + ".q_a_layernorm", source, "latent", epsilon);
  }
  auto query = expand(queryRank > 0 ? ".q_b_proj" : ".q_proj", source,
                      queryRank > 0 ? "latent" : "hidden", nopeSize, ropeSize);
  auto latent =
      linear(b, name + ".kv_a_proj_with_mqa", x, "hidden", {"latent", kvRank + ropeSize}, settings)
          .split(2, {kvRank, ropeSize});
  b.offerSlices(name + ".kv_a_proj_with_mqa.weight", "heads", slicesOf(0, {kvRank, ropeSize}));
  Tensor normed = rmsNorm(b, name + ".kv_a_layernorm", latent[0], "latent", epsilon);
  Tensor chosen = indexer ? indexer->choose(name + ".indexer", x, source, layer) : Tensor();
  const bool keepsLatents = chosen || b.generates(); // for a cache a fraction of the size
  auto keyAndValue = keepsLatents ? decltype(query)()
                                  : expand(".kv_b_proj", normed, "latent", nopeSize, valueSize);

  b.setName(name);
  auto rotate = [&](Tensor part) { return rotary ? (*rotary)(part) : part; };
  Tensor shared = rotate(splitHeads(latent[1], ropeSize)).reshape(latent[1].shape());
  Tensor q = concat({query[0], rotate(query[1])}, 3), y;
  const double scale = (rotary ? rotary->getScoreFactor() : 1) / std::sqrt(nopeSize + ropeSize);
  if (keepsLatents) {
    const std::string matrix = name + ".kv_b_proj.weight";
    Tensor up = b.weight(matrix, {{"heads", heads * (nopeSize + valueSize)}, {"latent", kvRank}},
                         {.stddev = stack.stddev});
    b.offerSlices(matrix, "heads", slicesOf(0, {nopeSize, valueSize}));
    const int64_t batch = x.shape()[0], length = x.shape()[1];
    y = b(SparseAttentionOp::create(b, typeOf(q).clone({batch, length, heads, valueSize}), q,
                                    concat({normed, shared}, 2), up, nullptr, chosen,
                                    b.getF32FloatAttr(scale)))
            .reshape({batch, length, heads * valueSize});
  } else {
    Tensor k = concat({keyAndValue[0], shared.broadcast(query[1].shape(), {0, 1, 3})}, 3);
    y = attend(b, name, q, k, keyAndValue[1], {scale, 0, dropout});
  }
  return linear(b, name + ".o_proj", y, "heads", {"hidden", stack.hidden}, settings);
}

} // namespace lfc::models
