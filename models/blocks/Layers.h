// The small layers that every family shares. `name` is the module's name in transformers.

#pragma once

#include "dialects/graph/Activations.h"
#include "models/Config.h"
#include "models/ModelBuilder.h"

namespace lfc::models {

struct LinearSettings {
  double stddev = 0;
  bool bias = false;
  /// GPT-2 stores its matrices as [in, out].
  bool inputMajor = false;
  /// Routers stay f32 in any precision.
  bool exact = false;
};

Tensor linear(ModelBuilder &b, const std::string &name, Tensor x, llvm::StringRef inAxis, Axis out,
              const LinearSettings &settings);

struct Norm {
  /// Gemma's weight is its scale less 1. A layer norm takes off the mean, and has a bias.
  enum class Kind { Rms, ZeroCenteredRms, Layer };

  Kind kind = Kind::Rms;
  double epsilon = 1e-6;
  std::string parameter = ".weight"; ///< empty for an RMS norm that has no weight

  /// Over the last dimension, which `axis` names.
  Tensor operator()(ModelBuilder &b, const std::string &name, Tensor x,
                    llvm::StringRef axis = "hidden") const {
    return inParts(b, name, x, axis, 1).front();
  }
  /// The same, cut into equal parts. Whatever takes those can then share the norm's kernel.
  llvm::SmallVector<Tensor, 3> inParts(ModelBuilder &b, const std::string &name, Tensor x,
                                       llvm::StringRef axis, int64_t count) const;
};

inline Tensor rmsNorm(ModelBuilder &b, const std::string &name, Tensor x, llvm::StringRef axis,
                      double epsilon) {
  return Norm{.epsilon = epsilon}(b, name, x, axis);
}

graph::Activation readActivation(Config &config, llvm::StringRef key, llvm::StringRef fallback);

/// log(1 + exp(x)).
Tensor softplus(Tensor x);

/// Dropout from the `hidden_dropout` stream.
Tensor dropout(ModelBuilder &b, const std::string &name, Tensor x, double probability);

/// Marks the residual stream, [batch, sequence, hidden] or [batch, sequence, streams, hidden],
/// between two blocks. An `exact` one stays f32 in any precision.
Tensor boundary(ModelBuilder &b, Tensor x, bool exact = false);

/// Refuses sequences that are longer than a table of so many positions.
void requirePositions(const ModelBuilder &b, int64_t count);

struct Embedding {
  Tensor table;
  Tensor vectors;
};

Embedding embed(ModelBuilder &b, const std::string &name, Tensor ids, Axis entries, Axis width,
                const Initializer &initializer);

} // namespace lfc::models
