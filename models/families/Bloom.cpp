#include "models/families/Common.h"

namespace lfc::models {

ModelOutput buildBloom(ModelBuilder &b, Config &config) {
  // With both of these, transformers leaves two biases out of each layer.
  if (config.size("pretraining_tp", 1) > 1)
    config.refuseUnless("slow_but_exact", false);
  LayerStack stack(
      b, config,
      {.hidden = 64,
       .depth = 2,
       .norm = {Norm::Kind::Layer, 1e-5},
       .residual = {.dropout = config.fraction("hidden_dropout", 0),
                    .addsToNormed = config.flag("apply_residual_connection_post_layernorm", false)},
       .keys = {config.either("n_embed", "hidden_size"),
                config.either("num_hidden_layers", "n_layer"), "layer_norm_epsilon"},
       .base = "transformer.",
       .prefix = "h.",
       .finalNorm = "ln_f"});
  Attention attention(stack, {.heads = 8,
                              .qkvBias = true,
                              .outputBias = true,
                              .positions = Positions::Alibi,
                              .form = Qkv::Interleaved,
                              .module = ".self_attention",
                              .qkv = ".query_key_value",
                              .output = ".dense",
                              .keys = {.heads = config.either("num_attention_heads", "n_head"),
                                       .kvHeads = "",
                                       .headSize = ""}});
  Mlp mlp(stack,
          {.width = 4 * config.integer(stack.keys.hidden, stack.hidden, 1, Config::widest / 4),
           .activation = "gelu_pytorch_tanh",
           .bias = true,
           .form = MlpSettings::Form::Plain,
           .up = ".dense_h_to_4h",
           .down = ".dense_4h_to_h",
           .keys = {"", ""}});
  stack.assign({&attention, &mlp});
  auto normalize = [&](Tensor x) {
    return stack.norm(b, "transformer.word_embeddings_layernorm", boundary(b, x));
  };
  return buildDecoder(stack, {.vocabulary = 250880,
                              .embedding = "word_embeddings",
                              .afterEmbedding = normalize,
                              .head = {.tied = true},
                              .keys = {.paddingToken = ""}});
}

} // namespace lfc::models
