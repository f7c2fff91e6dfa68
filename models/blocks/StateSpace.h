#pragma once

#include "models/blocks/Layers.h"

namespace lfc::models {

/// Mamba-2's mixer: a projection, a short convolution, a scan, a gated norm and a projection back.
struct StateSpace {
  int64_t heads = 0;
  int64_t headSize = 0;
  /// Each group of heads has one B and one C, of `stateSize`.
  int64_t groups = 0;
  int64_t stateSize = 0;
  int64_t taps = 0;
  int64_t chunk = 0;
  graph::Activation activation = graph::Activation::Silu;
  double epsilon = 0;
  bool projectionBias = false;
  bool convolutionBias = false;
  /// The least and the most that a step may be.
  std::pair<double, double> stepLimits;

  /// Of fresh weights: in_proj's, the bounds of the `steps` distribution, and a factor on
  /// out_proj's.
  double deviation = 0;
  std::array<double, 3> freshSteps = {};
  double outputScale = 1;
};

Tensor stateSpaceMixer(ModelBuilder &b, const std::string &name, Tensor x, const StateSpace &mixer);

} // namespace lfc::models
