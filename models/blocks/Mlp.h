#pragma once

#include "models/blocks/LayerStack.h"

namespace lfc::models {

struct MlpSettings {
  /// A gated one is down(activation(gate(x)) x up(x)), and a plain one down(activation(up(x))). A
  /// fused one is gated, with the gate's rows first in `up`.
  enum class Form { Gated, Fused, Plain };

  int64_t width = 11008;
  llvm::StringRef activation = "silu";
  bool bias = false, inputMajor = false;
  std::optional<double> outputStddev; ///< by default the stack's
  /// A gate is held below it, and what that multiplies within it on either side.
  std::optional<double> limit;
  Form form = Form::Gated;
  std::string module = ".mlp", gate = ".gate_proj", up = ".up_proj", act, down = ".down_proj";
  struct {
    llvm::StringRef width = "intermediate_size", activation = "hidden_act";
  } keys;
};

class Mlp : public Block {
public:
  Mlp(const LayerStack &stack, MlpSettings defaults);
  Tensor forward(const std::string &name, Tensor x, int64_t layer) override;

  MlpSettings settings;
  graph::Activation activation;
};

} // namespace lfc::models
