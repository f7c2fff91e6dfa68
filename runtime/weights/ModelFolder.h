// The parts of a Hugging Face folder that are not weights.

#pragma once

#include "runtime/artifact/Artifact_generated.h"

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace lfc::runtime {

/// A setting with two values, as text.
struct Difference {
  std::string key;
  std::string before;
  std::string after;
};

/// The top-level keys in which a config means another model than the artifact's, which is `after`.
/// Those that only keep records, such as `transformers_version`, or say how the weights are stored,
/// do not count.
std::vector<Difference> compareConfigs(std::string_view config, const schema::Model &model);

/// Throws InputError unless the folder's config, with `overrides` laid over it, is the artifact's.
void checkModelConfig(const std::filesystem::path &folder, std::string_view overrides,
                      const schema::Model &model);

/// The config.json that goes with weights of this type, as PyTorch names it.
std::string configForType(std::string_view config, const char *type);

/// The one that goes with a checkpoint's weights.
std::string checkpointConfig(const schema::Model &model);

/// Contents by file name.
using CompanionFiles = std::map<std::string, std::string>;

/// A folder's tokenizer, chat template and generation settings.
CompanionFiles readCompanionFiles(const std::filesystem::path &folder);

} // namespace lfc::runtime
