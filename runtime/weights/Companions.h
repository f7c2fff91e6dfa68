// A tokenizer's files refer to each other, as a model's chat templates do. So each kind is replaced
// as a set: a stale special_tokens_map.json beside a new tokenizer_config.json would win over it.

#pragma once

#include "runtime/weights/ModelFolder.h"

namespace lfc::runtime {

/// An adapter's files, and its base's of each kind that it lacks. Either path may be empty. Throws
/// InputError.
CompanionFiles readCompanionFiles(const std::filesystem::path &base,
                                  const std::filesystem::path &adapter);

/// Makes this the only chat template.
void replaceTemplates(CompanionFiles &files, const std::string &source);

/// Also makes the folders that names have.
void writeCompanionFiles(const std::filesystem::path &folder, const CompanionFiles &files);

} // namespace lfc::runtime
