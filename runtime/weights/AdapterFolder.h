// What a PEFT folder holds beside its tensors.

#pragma once

#include "runtime/weights/ModelFolder.h"

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace lfc::runtime {

constexpr const char *adapterConfigFile = "adapter_config.json";
/// What PEFT's config has no key for: the base as it was while the adapter trained.
constexpr const char *adapterBaseFile = "lfc_base.json";
/// Follows a table's module in the name of its trained rows. They replace the base's rows.
constexpr std::string_view tokenRowsSuffix = ".token_adapter.trainable_tokens_delta";

bool isAdapterFolder(const std::filesystem::path &folder);

struct AdapterConfig {
  std::string base; ///< a folder or a hub name, or empty
  int64_t rank = 0;
  double alpha = 0; ///< such that the scale is alpha / rank
  bool inputMajor = false;
  bool isClassifier = false;
  /// PEFT's trainable tokens, by the ending of a table's module. An empty one is the embedding.
  std::map<std::string, std::vector<int64_t>> tokens;
  /// A key that is set, and that `lora` has no twin of; or empty.
  std::string keyBeyondRecipes;

  // Only an adapter that lfc trained says these.
  std::string overrides = "{}"; ///< that were laid over the base's config
  bool nf4 = false;
  std::string baseSample; ///< `random`, a hash of some of the base's weights, or empty

  /// Those of any one table, which `tokens.train` gives to both.
  std::vector<int64_t> trainedTokens() const;

  /// False if the weights in `folder` are known not to be those that it was trained on.
  bool mayBelongTo(const std::filesystem::path &folder) const;
};

/// Throws InputError for an adapter that is no sum of the base and low-rank changes.
AdapterConfig readAdapterConfig(const std::filesystem::path &folder);

/// The ids of `tokens.train`, in the order of their rows.
std::vector<int64_t> trainedTokens(const schema::Adapter &adapter);

struct AdaptedModel {
  std::filesystem::path folder;
  std::string overrides;
  bool isRandom = false;
};

/// The files for an artifact's adapter on this model.
CompanionFiles adapterFilesFor(const schema::Artifact &artifact, const AdaptedModel &base);

} // namespace lfc::runtime
