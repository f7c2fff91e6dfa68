#pragma once

#include "runtime/weights/AdapterFolder.h"
#include "runtime/weights/PeftKey.h"

#include <algorithm>
#include <cmath>
#include <regex>

namespace lfc::exporter {

/// With the keys of adapter_config.json that only merging can follow.
struct PeftConfig : runtime::AdapterConfig {
  /// `basics` are those of the same folder. Throws InputError.
  PeftConfig(const std::filesystem::path &folder, const AdapterConfig &basics)
      : AdapterConfig(basics) {
    std::string file = folder / runtime::adapterConfigFile;
    json config = readJsonObject(file);
    rsLora = config["use_rslora"] == true;
    runtime::readPeftKey(file, config, "alpha_pattern", alphaPatterns);
    runtime::readPeftKey(file, config, "modules_to_save", wholeModules);
    runtime::readPeftKey(file, config, "target_parameters", targetParameters);
    runtime::readPeftKey(file, config, "ensure_weight_tying", keepsTie);
    // Before 0.19, PEFT took a fused expert's matrix for [in, out]. Before 0.18 it names no
    // version.
    const json &version = config["peft_version"];
    transposesExperts = !version.is_string() || version.get<std::string>().starts_with("0.18.");
  }

  /// Of the pair of this rank on a module, or on one of `targetParameters`.
  double scaleOf(const std::string &key, int64_t ownRank) const {
    double own = rsLora ? alpha / std::sqrt(rank) : alpha;
    for (const auto &[pattern, value] : alphaPatterns)
      try {
        if (std::regex_match(key, std::regex("(.*\\.)?(" + pattern + ")"))) {
          own = value;
          break;
        }
      } catch (const std::regex_error &error) {
        throw InputError(
            "{}: lfc cannot read {} in alpha_pattern ({}); merge this adapter with PEFT",
            runtime::adapterConfigFile, pattern, error.what());
      }
    return own / (rsLora ? std::sqrt(ownRank) : static_cast<double>(ownRank));
  }

  bool savesWhole(const std::string &module) const {
    return std::ranges::any_of(wholeModules,
                               [&](const auto &each) { return module.ends_with(each); });
  }

  bool targetsParameter(const std::string &name) const {
    return std::ranges::any_of(
        targetParameters, [&](const auto &each) { return ("." + name).ends_with("." + each); });
  }

  std::vector<int64_t> tokensOf(const std::string &module) const {
    for (const auto &[ending, ids] : tokens)
      if (module.ends_with(ending))
        return ids;
    return {};
  }

  bool rsLora = false;
  std::map<std::string, double> alphaPatterns;
  std::vector<std::string> wholeModules, targetParameters;
  bool keepsTie = false;          ///< whether a tied head follows what trains the embedding
  bool transposesExperts = false; ///< whether A goes with a fused expert's outputs
};

} // namespace lfc::exporter
