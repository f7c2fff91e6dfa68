// A model's layers, each a mixer and a feed-forward block of any kind.

#pragma once

#include "models/blocks/Layers.h"

namespace lfc::models {

class Block;

/// Each block comes after a norm, and is added to the residual stream. Either may be null.
struct Layer {
  Block *mixer = nullptr, *feedForward = nullptr;
};

/// Like the blocks' settings, these hold a family's defaults (Llama's, as they stand) and the
/// config keys that replace them. An empty key is no setting in that family.
struct StackSettings {
  int64_t hidden = 4096, depth = 32;
  double stddev = 0.02;
  Norm norm;
  struct {
    double scale = 1, dropout = 0; ///< of what each block adds
    /// Whether a block is added to its norm's result, and not to the stream before that.
    bool addsToNormed = false;
    bool exact = false; ///< f32 in any precision
  } residual;
  struct {
    llvm::StringRef hidden = "hidden_size", depth = "num_hidden_layers", epsilon = "rms_norm_eps";
  } keys;

  // Modules' names: `base`, then those after it, then those after a layer's.
  std::string base = "model.", prefix = "layers.", finalNorm = "norm";
  struct Names {
    std::string preNorm, postNorm; ///< empty for none
    std::string dropout = ".dropout";
    std::string connection;
  } mixer = {".input_layernorm"}, feedForward = {".post_attention_layernorm"};
};

/// How a block is joined to the residual stream: what it reads, and how its result gets there.
struct Connection {
  Tensor input;
  std::function<Tensor(Tensor)> add;
};

class LayerStack : public StackSettings {
public:
  LayerStack(ModelBuilder &b, Config &config, StackSettings defaults = {});

  /// Makes all layers such a `layer`, or those whose index `where` accepts.
  void assign(Layer layer, llvm::function_ref<bool(int64_t)> where = nullptr);

  /// Runs the first `depth` layers. They are numbered on from the builder's, which is left at the
  /// one after them.
  Tensor run(Tensor x) const;
  Tensor runLayer(const std::string &name, Tensor x, int64_t index) const;
  Tensor normalize(Tensor x) const { return norm(b, base + finalNorm, x); }

  ModelBuilder &b;
  Config &config;
  std::vector<Layer> layers;
  /// Takes the place of the plain sum, given the connection's name and the residual stream.
  std::function<Connection(const std::string &, Tensor)> connect;
  /// Changes the residual stream at the end of each layer, given that one's name and index.
  std::function<Tensor(const std::string &, Tensor, int64_t)> afterLayer;
};

/// A mixer or a feed-forward block. One object serves all layers that have such a block, each with
/// weights of its own, so its constructor builds what they share, such as RoPE's angles.
class Block {
public:
  Block(const LayerStack &stack, std::string module)
      : stack(stack), b(stack.b), module(std::move(module)) {}
  virtual ~Block() = default;

  /// From and to [batch, sequence, hidden]. `name` is the layer's, followed by `module`.
  virtual Tensor forward(const std::string &name, Tensor x, int64_t layer) = 0;

  const LayerStack &stack;
  ModelBuilder &b;
  std::string module;
};

} // namespace lfc::models
