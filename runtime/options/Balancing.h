// A recipe's `moe` keys.

#pragma once

#include <optional>

namespace lfc::models {

/// How the experts' loads are kept even. Empty stands for `auto`.
struct Balancing {
  std::optional<double> balanceLoss;
  double zLoss = 0;
  std::optional<double> biasUpdateRate;
  double orthogonalityLoss = 0;
  double capacityFactor = 0; ///< 0 for `none`
  double mtpLoss = 0;
};

} // namespace lfc::models
