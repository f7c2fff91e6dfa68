#include "models/families/Common.h"

namespace lfc::models {
namespace {

/// An MLP, and beside it experts, each between norms of its own. Its input is the residual stream,
/// of which the router takes a third norm.
class MlpAndExperts : public Experts {
public:
  explicit MlpAndExperts(const Mlp &mlp) : Experts(mlp, "num_experts", 0, "top_k_experts", 0) {
    module = "";
    width = stack.config.width("moe_intermediate_size", 0);
    stackInCheckpoints("output_major");
    router.module = ".router.proj";
    router.renormalizes = true;
    router.scalesName = ".router.per_expert_scale";
  }

  Tensor forward(const std::string &name, Tensor x, int64_t layer) override {
    auto norm = [&](const char *part, Tensor y) { return stack.norm(b, name + part, y); };
    Tensor shared = dense.forward(name + ".mlp", norm(".pre_feedforward_layernorm", x), layer);
    shared = norm(".post_feedforward_layernorm_1", shared);
    const Norm routerNorm{.epsilon = stack.norm.epsilon, .parameter = ".scale"};
    Tensor forRouter = routerNorm(b, name + ".router", x) * (1 / std::sqrt(stack.hidden));
    Tensor routed = mix(name, norm(".pre_feedforward_layernorm_2", x), forRouter);
    return shared + norm(".post_feedforward_layernorm_2", routed);
  }
};

/// Each layer ends by adding a gated vector of its own, which comes from the token alone.
class PerLayerInputs {
public:
  PerLayerInputs(const LayerStack &stack, graph::Activation activation)
      : stack(stack), activation(activation),
        size(stack.config.integer("hidden_size_per_layer_input", 256, 0,
                                  Config::widest / stack.depth)) {}

  void prepare(Decoder decoder, Tensor embedded) {
    if (size == 0)
      return;
    ModelBuilder &b = stack.b;
    const Axis all{"layer_inputs", stack.depth * size};
    const Shape shape = {embedded.shape()[0], embedded.shape()[1], stack.depth, size};
    decoder.embedding = "embed_tokens_per_layer";
    Embedding own = decoder.lookUp(stack, b.tokenInput("tokens"), all);
    stack.config.refuseUnless("vocab_size_per_layer_input", own.table.shape()[0]);
    Tensor projected = linear(b, stack.base + "per_layer_model_projection", embedded, "hidden", all,
                              {stack.stddev}) *
                       (1 / std::sqrt(stack.hidden));
    projected = stack.norm(b, stack.base + "per_layer_projection_norm", projected.reshape(shape),
                           "layer_input");
    Tensor sum = (projected + own.vectors.reshape(shape) * std::sqrt(size)) * std::sqrt(0.5);
    inputs = sum.reshape(own.vectors.shape()).splitEvenly(2, stack.depth);
  }

  Tensor add(const std::string &name, Tensor x, int64_t layer) const {
    if (size == 0)
      return x;
    ModelBuilder &b = stack.b;
    Tensor gate = linear(b, name + ".per_layer_input_gate", x, "hidden", {"layer_input", size},
                         {stack.stddev});
    Tensor y = linear(b, name + ".per_layer_projection", activate(activation, gate) * inputs[layer],
                      "layer_input", {"hidden", stack.hidden}, {stack.stddev});
    return x + stack.norm(b, name + ".post_per_layer_input_norm", y);
  }

private:
  using Shape = graph::Shape;

  const LayerStack &stack;
  graph::Activation activation;
  int64_t size;
  llvm::SmallVector<Tensor, 3> inputs;
};

/// Whether each layer has the window. As in transformers, the last never does.
std::vector<bool> readSlidingLayers(const LayerStack &stack) {
  const std::vector<std::string> types =
      stack.config.choices("layer_types", stack.depth, {"full_attention", "sliding_attention"});
  std::vector<bool> slides(stack.depth);
  for (int64_t layer : llvm::seq(stack.depth - 1))
    slides[layer] = types.empty() ? (layer + 1) % 6 != 0 : types[layer] == "sliding_attention";
  return slides;
}

/// The head size and the KV heads of the layers without a window. The makers' files have keys for
/// them, and transformers saves an entry for each such layer, whose number may have leading zeros.
std::pair<int64_t, int64_t> readFullHeads(const Attention &sliding, const std::vector<bool> &slides,
                                          bool projectsOnce) {
  Config &config = sliding.stack.config;
  if (!config.has("per_layer_config"))
    return {config.width("global_head_dim", 512),
            projectsOnce ? config.size("num_global_key_value_heads", sliding.kvHeads)
                         : sliding.kvHeads};
  for (const char *key : {"global_head_dim", "num_global_key_value_heads"})
    config.hide(key, "per_layer_config");
  Config entries = config.object("per_layer_config");
  std::optional<std::pair<int64_t, int64_t>> found;
  for (size_t layer = 0; layer < slides.size(); ++layer) {
    if (slides[layer])
      continue;
    std::string key = std::to_string(layer);
    while (key.size() < std::to_string(slides.size()).size() && !entries.has(key))
      key.insert(0, "0");
    Config own = entries.object(key);
    std::pair sizes(own.width("head_dim", sliding.headSize),
                    own.size("num_key_value_heads", sliding.kvHeads));
    own.refuseUnread("only head_dim and num_key_value_heads may differ among layers");
    if (found.value_or(sizes) != sizes)
      throw ConfigError("per_layer_config gives layer {0} other heads than an earlier layer of "
                        "full_attention, but lfc needs the same in all of those",
                        layer);
    found = sizes;
  }
  entries.refuseUnread("only layers of full_attention may have settings of their own");
  return *found;
}

AttentionSettings gemma4Attention(llvm::StringRef layerType, const nlohmann::json &rope) {
  return {.heads = 8,
          .kvHeads = 4,
          .headSize = 256,
          .rope = {.maxPositions = 131072,
                   .dialect = RopeSettings::Dialect::Gemma4,
                   .layerType = layerType,
                   .thetaKey = "",
                   .fallback = rope},
          .scale = 1,
          .queryNorm = ".q_norm",
          .keyNorm = ".k_norm",
          .keys = {.layerTypes = "", .bias = "attention_bias"}};
}

/// The last layers use the keys and values of the last earlier one of their type.
int64_t readFirstSharingLayer(const LayerStack &stack, const std::vector<bool> &slides) {
  const int64_t count = stack.config.integer("num_kv_shared_layers", 0, 0, stack.depth - 1);
  const auto first = slides.end() - count;
  for (int64_t layer : llvm::seq(stack.depth - count, stack.depth)) {
    if (std::find(slides.begin(), first, slides[layer]) == first)
      throw ConfigError("num_kv_shared_layers is {0}, which leaves layer {1} no earlier one of its "
                        "type to share with; lower it",
                        count, layer);
    for (const char *unused : {"k_proj.", "v_proj.", "k_norm."}) // which published files hold
      stack.b.facts.sparePrefixes.push_back(
          llvm::formatv("{0}layers.{1}.self_attn.{2}", stack.base, layer, unused));
  }
  return stack.depth - count;
}

ModelOutput buildAnyGemma4(ModelBuilder &b, Config &config, const std::string &base,
                           Decoder decoder) {
  config.refuseUnless("use_bidirectional_attention", "vision"); // which leaves text causal
  config.refuseUnless("rope_scaling", nullptr);
  LayerStack stack(b, config,
                   {.hidden = 2304,
                    .depth = 30,
                    .base = base,
                    .mixer = {".input_layernorm", ".post_attention_layernorm"},
                    .feedForward = {".pre_feedforward_layernorm", ".post_feedforward_layernorm"}});
  const std::vector<bool> slides = readSlidingLayers(stack);
  const int64_t firstSharing = readFirstSharingLayer(stack, slides);
  const bool projectsOnce = config.flag("attention_k_eq_v", false);
  AttentionSettings settings = gemma4Attention("sliding_attention", {{"rope_theta", 1e4}});
  settings.window = config.integer("sliding_window", 512, 1, INT32_MAX);
  Attention sliding(stack, settings);
  settings = gemma4Attention(
      "full_attention",
      {{"rope_type", "proportional"}, {"partial_rotary_factor", 0.25}, {"rope_theta", 1e6}});
  std::tie(settings.headSize, settings.kvHeads) = readFullHeads(sliding, slides, projectsOnce);
  config.requireDivisor("num_global_key_value_heads", *settings.kvHeads, "num_attention_heads",
                        sliding.heads);
  settings.keys.headSize = settings.keys.kvHeads = "";
  Attention full(stack, settings);
  full.projectsOnce = projectsOnce;
  full.normsValues = sliding.normsValues = true;
  full.firstSharingLayer = sliding.firstSharingLayer = firstSharing;

  Mlp mlp(stack, {.width = 9216,
                  .activation = "gelu_pytorch_tanh",
                  .keys = {.activation = "hidden_activation"}});
  std::array<Mlp, 2> mlps = {mlp, mlp}; // before the sharing layers, and in them
  mlps[1].settings.width *= config.flag("use_double_wide_mlp", false) ? 2 : 1;
  std::vector<MlpAndExperts> mixtures;
  if (config.flag("enable_moe_block", false)) {
    mixtures = std::vector<MlpAndExperts>(mlps.begin(), mlps.end());
    stack.feedForward.preNorm.clear();
  }
  for (int64_t layer : llvm::seq(stack.depth)) {
    const size_t kind = layer < firstSharing ? 0 : 1;
    stack.layers[layer] = {slides[layer] ? &sliding : &full,
                           mixtures.empty() ? static_cast<Block *>(&mlps[kind]) : &mixtures[kind]};
  }

  PerLayerInputs inputs(stack, mlp.activation);
  stack.afterLayer = [&](const std::string &name, Tensor x, int64_t layer) {
    x = inputs.add(name, x, layer);
    return x * b.scalarBuffer(name + ".layer_scalar", 1);
  };
  decoder.vocabulary = 262144;
  decoder.paddingToken = 0;
  decoder.embeddingScale = std::sqrt(stack.hidden);
  decoder.afterEmbedding = [&](Tensor x) {
    inputs.prepare(decoder, x);
    return x;
  };
  if (config.has("final_logit_softcapping"))
    decoder.head.softcap = config.positive("final_logit_softcapping");
  return buildDecoder(stack, decoder);
}

} // namespace

ModelOutput buildGemma4Text(ModelBuilder &b, Config &config) {
  return buildAnyGemma4(b, config, "model.", {.head = {.tied = true}});
}

ModelOutput buildGemma4(ModelBuilder &b, Config &config) {
  Config text = config.object("text_config");
  b.facts.sparePrefixes = {"model.vision_tower.", "model.embed_vision.", "model.audio_tower.",
                           "model.embed_audio."};
  return buildAnyGemma4(
      b, text, "model.language_model.",
      {.head = {.tied = config.flag("tie_word_embeddings", true)}, .keys = {.tied = ""}});
}

} // namespace lfc::models
