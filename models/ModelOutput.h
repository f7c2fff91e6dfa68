#pragma once

#include "models/ModelBuilder.h"

namespace lfc::models {

/// What predicts tokens: cap(scale x hidden x weight^T + bias).
struct Head {
  bool tied = false; ///< to the embedding
  double deviation = 0;
  std::string name = "lm_head";
  bool bias = false;
  bool unitRows = false; ///< whether the weight's rows are taken at unit length
  double scale = 1;
  double softcap = 0; ///< 0 for none
};

/// Where a family ends and an objective begins.
struct ModelOutput {
  Tensor hidden;    ///< the last hidden state, after the final norm
  Tensor embedding; ///< the table, [vocabulary, hidden]
  Head head;
  Tensor mtpHidden; ///< that of the multi-token prediction layer, if this task trains one
};

} // namespace lfc::models
