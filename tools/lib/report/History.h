#pragma once

#include "tools/lib/report/pages/Chart.h"

#include <filesystem>
#include <map>

namespace lfc::report {

/// What a run's metrics.jsonl holds.
struct History {
  /// From a run's folder or the file itself. A last line that is still being written is left out.
  /// Throws InputError.
  static History read(const std::filesystem::path &given);

  /// Empty for a key that the run lacks.
  const std::vector<pages::Point> &of(const std::string &key) const;

  std::string name;
  /// By key, the finite values over their steps; and `tokens_per_second`.
  std::map<std::string, std::vector<pages::Point>> series;
  uint64_t lastStep = 0;
  std::vector<uint64_t> skipped;
};

} // namespace lfc::report
