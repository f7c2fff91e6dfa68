#include "models/families/Common.h"

namespace lfc::models {
namespace {

ModelOutput buildAnyGpt2(ModelBuilder &b, Config &config, bool hasExperts) {
  config.flag("reorder_and_upcast_attn", false); // scores are always summed in f32
  b.facts.ignoredSuffixes = {".attn.bias", ".attn.masked_bias"};
  // transformers lets the names that other families use stand for GPT-2's own.
  LayerStack stack(b, config,
                   {.hidden = 768,
                    .depth = 12,
                    .norm = {Norm::Kind::Layer, 1e-5},
                    .residual = {.dropout = config.fraction("resid_pdrop", 0.1)},
                    .keys = {config.either("hidden_size", "n_embd"),
                             config.either("num_hidden_layers", "n_layer"), "layer_norm_epsilon"},
                    .base = "transformer.",
                    .prefix = "h.",
                    .finalNorm = "ln_f",
                    .mixer = {.preNorm = ".ln_1", .dropout = ".resid_dropout"},
                    .feedForward = {".ln_2"}});
  const double outputStddev = stack.stddev / std::sqrt(2 * stack.depth);
  Attention attention(
      stack, {.heads = 12,
              .qkvBias = true,
              .outputBias = true,
              .inputMajor = true,
              .outputStddev = outputStddev,
              .positions = Positions::None,
              .scale = config.flag("scale_attn_weights", true) ? std::nullopt : std::optional(1.0),
              .dividesByLayer = config.flag("scale_attn_by_inverse_layer_idx", false),
              .dropout = 0.1,
              .form = Qkv::Fused,
              .module = ".attn",
              .qkv = ".c_attn",
              .output = ".c_proj",
              .qkvAxis = "heads",
              .keys = {config.either("num_attention_heads", "n_head"), "", "", "attn_pdrop", ""}});
  Mlp mlp(stack, {.width = 4 * stack.hidden,
                  .activation = "gelu_new",
                  .bias = true,
                  .inputMajor = true,
                  .outputStddev = outputStddev,
                  .form = MlpSettings::Form::Plain,
                  .up = ".c_fc",
                  .act = ".act",
                  .down = ".c_proj",
                  .keys = {"n_inner", "activation_function"}});
  stack.assign({&attention, &mlp});
  std::optional<Experts> experts;
  if (hasExperts) {
    experts.emplace(mlp, "num_local_experts", 8, "num_experts_per_tok", 2);
    experts->router.renormalizes = config.flag("norm_topk_prob", true);
    experts->router.balanceLoss = config.fraction("router_aux_loss_coef", 0.01);
    stack.assign({&attention, &*experts});
  }

  const Axis positions{"positions",
                       config.size(config.either("max_position_embeddings", "n_positions"), 1024)};
  requirePositions(b, positions.size);
  auto addPositions = [&](Tensor x) {
    Tensor ids = b.positions();
    x = x + embed(b, "transformer.wpe", ids ? ids : b.iota(x.shape().drop_back(), 1), positions,
                  {"hidden", stack.hidden}, {.stddev = stack.stddev})
                .vectors;
    return dropout(b, "transformer.drop", x, config.fraction("embd_pdrop", 0.1));
  };
  return buildDecoder(stack, {.vocabulary = 50257,
                              .embedding = "wte",
                              .afterEmbedding = addPositions,
                              .head = {.tied = true},
                              .keys = {.paddingToken = ""}});
}

} // namespace

ModelOutput buildGpt2(ModelBuilder &b, Config &config) { return buildAnyGpt2(b, config, false); }
ModelOutput buildGpt2Moe(ModelBuilder &b, Config &config) { return buildAnyGpt2(b, config, true); }

} // namespace lfc::models
