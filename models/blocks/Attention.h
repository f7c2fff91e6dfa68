#pragma once

#include "models/blocks/LayerStack.h"
#include "models/blocks/Rotary.h"

namespace lfc::models {

/// [batch, sequence, heads x size] as [batch, sequence, heads, size].
Tensor splitHeads(Tensor x, int64_t size);

struct ScoreSettings {
  double scale = 1;
  int64_t window = 0; ///< 0 for none
  double dropout = 0, softcap = 0;
  bool alibi = false, ofImages = false;
  int64_t chunk = 0; ///< 0 for none
  Tensor sinks;      ///< [heads], or null
};

/// Scaled dot-product attention over split heads.
Tensor attendByHeads(ModelBuilder &b, const std::string &name, Tensor query, Tensor key,
                     Tensor value, const ScoreSettings &settings);
/// The same, with the result's heads joined again.
Tensor attend(ModelBuilder &b, const std::string &name, Tensor query, Tensor key, Tensor value,
              const ScoreSettings &settings);

/// `sliding_window`, where null means none.
std::optional<int64_t> readWindow(Config &config, std::optional<int64_t> fallback = 4096);

/// Whether each layer has RoPE, by `no_rope_layers` or else `no_rope_layer_interval`.
std::vector<bool> readRopeLayers(const LayerStack &stack);

/// RoPE for a stack's tokens. It follows their grid positions in a model that takes images.
Rotary readRotary(const LayerStack &stack, const RopeSettings &settings, int64_t headSize);

enum class Positions { Rope, Alibi, None };

/// Q, K and V are three matrices, or one. That holds all queries, all keys and then all values; or,
/// if it is interleaved, each KV head's queries, key and value in turn.
enum class Qkv { Separate, Fused, Interleaved };

struct AttentionSettings {
  int64_t heads = 32;
  std::optional<int64_t> kvHeads;  ///< by default as many as heads
  std::optional<int64_t> headSize; ///< by default hidden / heads
  bool qkvBias = false, outputBias = false, inputMajor = false;
  std::optional<double> outputStddev; ///< by default the stack's

  Positions positions = Positions::Rope;
  RopeSettings rope;
  std::optional<double> scale; ///< by default 1 / sqrt(headSize)
  bool dividesByLayer = false; ///< whether layer i's scale is divided by i + 1
  double softcap = 0;          ///< 0 for none
  double dropout = 0;
  /// The list under `keys.layerTypes` says which layers have the window; without it, `slides` does.
  std::optional<int64_t> window;
  std::function<bool(int64_t layer)> slides;  ///< by default all
  std::optional<RopeSettings> slidingRope;    ///< if the layers that slide have their own
  std::function<bool(int64_t layer)> rotates; ///< by default all
  /// Over patches, each of which sees all of its image. Otherwise it is causal, over tokens.
  bool ofImages = false;

  Qkv form = Qkv::Separate;
  std::string module = ".self_attn", qkv, output = ".o_proj";
  /// One matrix has one cut, so under GQA the ranks that share a KV head all project its queries.
  llvm::StringRef qkvAxis = "kv_heads";
  /// The names of norms over each head, if there are any.
  std::string queryNorm, keyNorm;
  bool normsAfterRope = false;
  /// Whether each is instead one norm over all heads of a separate projection.
  bool normsAcrossHeads = false;
  /// Whether a separate `q_proj` has, after each head's query, a sigmoid gate for its output.
  bool gatesOutput = false;
  struct {
    llvm::StringRef heads = "num_attention_heads", kvHeads = "num_key_value_heads";
    llvm::StringRef headSize = "head_dim", dropout = "attention_dropout";
    llvm::StringRef layerTypes = "layer_types", bias; ///< the last is for both biases
  } keys;
};

/// Grouped-query attention (GQA) with its projections.
class Attention : public Block {
public:
  Attention(const LayerStack &stack, AttentionSettings defaults);
  Tensor forward(const std::string &name, Tensor x, int64_t layer) override;

  AttentionSettings settings;
  int64_t heads, kvHeads, headSize;
  std::optional<Rotary> rotate;
  /// So many consecutive layers use the keys and values that the first of them projects.
  int64_t layersPerKv = 1;
  /// From this layer on, the last keys and values serve again, with their norms and RoPE.
  int64_t firstSharingLayer = INT64_MAX;
  /// Whether the keys' projection gives the values too.
  bool projectsOnce = false;
  /// Whether the norms of queries and keys have weights, and whether values have a norm without.
  bool normsHaveWeights = true, normsValues = false;
  /// Whether each head has a learned score that takes a share of the softmax.
  bool hasSinks = false;
  /// For each layer, how long the chunks are that no query sees out of, or 0. Empty for none.
  std::vector<int64_t> chunks;
  PositionScale queryScale; ///< in the layers without RoPE

private:
  /// Returns the queries, and sets any `gates`, and `keys` and `values` unless they are an earlier
  /// layer's.
  Tensor project(const std::string &name, Tensor x, bool sharesKv);

  std::vector<int64_t> windows;
  std::optional<Rotary> rotateSliding;
  int64_t calls = 0;
  Tensor keys, values, readyKeys, readyValues, gates;
};

} // namespace lfc::models
