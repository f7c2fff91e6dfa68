// A recipe's `lora`.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lfc {

struct Lora {
  int64_t rank = 8;
  double alpha = 16;
  /// The names of modules, or their last parts. None stands for all linear layers.
  std::vector<std::string> targets;
  double dropout = 0;
  bool nf4 = false;
  /// LU-LoRA: the adapters of so many first layers learn by a local rule, A at `localLr`, and B at
  /// `localLrRatio` times that.
  int64_t localLayers = 0;
  double localLr = 1.25e-6, localLrRatio = 1;
  /// `tokens.train`: the ids whose rows of the embedding and the head train too.
  std::vector<int64_t> tokens;
};

} // namespace lfc
