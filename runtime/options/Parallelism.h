// A recipe's `parallel` keys.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace lfc {

struct Parallelism {
  int64_t dp = 1;
  int64_t zero = 1;
  int64_t tp = 1;
  bool sequence = true;
  int64_t tpY = 1;
  int64_t tpSlices = 1;
  int64_t pp = 1;
  std::string schedule = "1f1b";
  int64_t chunks = 1;
  std::vector<int64_t> layers; ///< empty for `auto`
  int64_t cp = 1;
  std::string cpMode = "ring";
  int64_t cpWindow = 0; ///< 0 for `none`
  int64_t ep = 1;
  std::optional<double> epReserve; ///< empty for `auto`, and 0 for `all`

  int64_t ranks() const { return dp * tp * pp * cp; }
  bool operator==(const Parallelism &) const = default;
};

} // namespace lfc
