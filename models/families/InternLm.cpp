#include "models/families/Common.h"

namespace lfc::models {

ModelOutput buildInternLm2(ModelBuilder &b, Config &config) {
  LayerStack stack(b, config, {.mixer = {".attention_norm"}, .feedForward = {".ffn_norm"}});
  Attention attention(stack, {.qkvBias = true,
                              .outputBias = true,
                              .form = Qkv::Interleaved,
                              .module = ".attention",
                              .qkv = ".wqkv",
                              .output = ".wo",
                              .keys = {.headSize = "", .bias = "bias"}});
  Mlp mlp(stack, {.module = ".feed_forward", .gate = ".w1", .up = ".w3", .down = ".w2"});
  stack.assign({&attention, &mlp});
  return buildDecoder(stack, {.vocabulary = 103168,
                              .paddingToken = 0,
                              .embedding = "tok_embeddings",
                              .head = {.name = "output"}});
}

ModelOutput buildInternLm3(ModelBuilder &b, Config &config) {
  bool bias = config.flag("bias", false);
  LayerStack stack(b, config);
  Attention attention(stack, {.kvHeads = 32,
                              .qkvBias = config.flag("qkv_bias", false),
                              .outputBias = bias,
                              .rope = {.maxPositions = 32768}});
  Mlp mlp(stack, {.bias = bias});
  stack.assign({&attention, &mlp});
  return buildDecoder(stack, {.vocabulary = 128512});
}

} // namespace lfc::models
