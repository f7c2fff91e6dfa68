#pragma once

#include "runtime/weights/AdapterFolder.h"

namespace lfc::exporter {

/// With the keys of adapter_config.json that only merging can follow.
struct PeftConfig : runtime::AdapterConfig {
  /// `basics` are those of the same folder. Throws InputError.
  PeftConfig(const std::filesystem::path &folder, const AdapterConfig &basics);

  bool rsLora = false;
  std::map<std::string, double> alphaPatterns;
  std::vector<std::string> wholeModules, targetParameters;
  bool keepsTie = false;          ///< whether a tied head follows what trains the embedding
  bool transposesExperts = false; ///< whether A goes with a fused expert's outputs

  /// Of the pair of this rank on a module, or on one of `targetParameters`.
  double scaleOf(const std::string &key, int64_t ownRank) const;
  bool savesWhole(const std::string &module) const;
  bool targetsParameter(const std::string &name) const;
  std::vector<int64_t> tokensOf(const std::string &module) const;
};

} // namespace lfc::exporter
