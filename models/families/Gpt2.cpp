#include "models/blocks/Attention.h"
#include "models/blocks/Experts.h"
#include "models/blocks/Heads.h"
#include "models/families/Families.h"

namespace lfc::models {
namespace {

ModelFacts buildGpt(ModelBuilder &b, Config &config, std::optional<Experts> experts) {
  // transformers lets the names that other families use stand for GPT-2's own.
  const Axis hidden{"hidden", config.width(config.either("hidden_size", "n_embd"), 768)};
  const int64_t heads = config.size(config.either("num_attention_heads", "n_head"), 12);
  const int64_t layers = config.integer(config.either("num_hidden_layers", "n_layer"), 12, 1, 1024);
  const Axis positions{"positions",
                       config.size(config.either("max_position_embeddings", "n_positions"), 1024)};
  const Axis vocabulary{"vocabulary", config.size("vocab_size", 50257)};
  const Norm norm{Norm::Kind::Layer, config.positive("layer_norm_epsilon", 1e-5)};
  const double deviation = config.positive("initializer_range", 0.02);
  const double residualDropout = config.share("resid_pdrop", 0.1);
  const Mlp plain{.form = Mlp::Form::Plain,
                  .width = config.width("n_inner", 4 * hidden.size),
                  .activation = readActivation(config, "activation_function", "gelu_new"),
                  .settings = {deviation}};
  if (experts)
    experts->width = plain.width;
  config.flag("reorder_and_upcast_attn", false); // scores are always summed in f32
  const BatchShape batch = b.getBatch();
  if (hidden.size % heads != 0)
    throw ConfigError("n_head is {0}, but must divide n_embd, {1}", heads, hidden.size);
  if (b.getLongestRow() > positions.size)
    throw ConfigError("{2} is {0}, but this model has learned only {1} positions "
                      "(n_positions); set {2} to {1} or less",
                      b.getLongestRow(), positions.size,
                      b.getObjective().task == Task::Generate ? "--length" : "seq_length");

  const int64_t headSize = hidden.size / heads;
  const LinearSettings widening{.deviation = deviation, .bias = true, .inputMajor = true};
  LinearSettings residual = widening;
  residual.deviation /= std::sqrt(2 * layers);

  auto attention = [&](const std::string &name, Tensor x) {
    double scale = config.flag("scale_attn_weights", true) ? 1 / std::sqrt(headSize) : 1;
    if (config.flag("scale_attn_by_inverse_layer_idx", false))
      scale /= *b.layer + 1;
    auto qkv = linear(b, name + ".c_attn", x, hidden.name, {"heads", 3 * hidden.size}, widening)
                   .split(2, {hidden.size, hidden.size, hidden.size});
    b.offerSlices(name + ".c_attn.weight", "heads", graph::slicesOf(1, headSize));
    for (Tensor &part : qkv)
      part = splitHeads(part, headSize);
    x = attend(b, name, qkv[0], qkv[1], qkv[2], {scale, 0, config.share("attn_pdrop", 0.1)});
    x = linear(b, name + ".c_proj", x, "heads", hidden, residual);
    return dropout(b, name + ".resid_dropout", x, residualDropout);
  };

  auto mlp = [&](const std::string &name, Tensor x) {
    if (experts)
      return mixtureOfExperts(b, name, x, *experts, plain, layers);
    x = linear(b, name + ".mlp.c_fc", x, hidden.name, {"intermediate", plain.width}, widening);
    b.setName(name + ".mlp.act");
    return linear(b, name + ".mlp.c_proj", activate(plain.activation, x), "intermediate", hidden,
                  residual);
  };

  Embedding words = embed(b, "transformer.wte", b.tokenInput("tokens"), vocabulary, hidden.size,
                          {.deviation = deviation});
  Tensor own = b.positions();
  Embedding places = embed(b, "transformer.wpe", own ? own : b.iota({batch.rows, batch.length}, 1),
                           positions, hidden.size, {.deviation = deviation});
  Tensor x = words.rows + places.rows;
  x = boundary(b, dropout(b, "transformer.drop", x, config.share("embd_pdrop", 0.1)));
  for (int64_t layer = 0; layer < layers; ++layer) {
    b.layer = layer;
    std::string name = "transformer.h." + std::to_string(layer);
    x = boundary(b, x + attention(name + ".attn", norm(b, name + ".ln_1", x)));
    Tensor y = mlp(name, norm(b, name + ".ln_2", x));
    x = boundary(b, x + dropout(b, name + ".mlp.dropout", y, residualDropout));
  }
  b.layer.reset();
  addHead(b, norm(b, "transformer.ln_f", x), words,
          {config.flag("tie_word_embeddings", true), deviation});
  return {vocabulary.size, "transformer.", {".attn.bias", ".attn.masked_bias"}};
}

} // namespace

ModelFacts buildGpt2(ModelBuilder &b, Config &config) { return buildGpt(b, config, std::nullopt); }

ModelFacts buildGpt2Moe(ModelBuilder &b, Config &config) {
  Experts experts(config, "num_local_experts", 8, "num_experts_per_tok", 2);
  experts.router.renormalizes = config.flag("norm_topk_prob", true);
  experts.router.balanceLoss = config.share("router_aux_loss_coef", 0.01);
  return buildGpt(b, config, experts);
}

} // namespace lfc::models
