// The vision tower of Qwen3-VL and Qwen3.5.

#pragma once

#include "models/blocks/Decoder.h"

namespace lfc::models {

struct QwenTowerDefaults {
  int64_t firstToken = 0; ///< which begins an image; the next ends one
  int64_t imageToken = 0;
  /// Whether the tower's middle layers feed the decoder's first ones (DeepStack).
  bool feedsLayers = false;
};

/// Puts a language model beside its tower, as `outer` describes the two. See `addTower`.
Tensor addQwenTower(Config &outer, LayerStack &stack, Decoder &decoder,
                    const QwenTowerDefaults &defaults);

} // namespace lfc::models
