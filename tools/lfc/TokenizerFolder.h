#pragma once

#include "runtime/recipe/Recipe.h"
#include "runtime/weights/ModelFolder.h"

#include <cstdint>

namespace lfc::driver {

/// A folder with the model's config.json and these files, for the Python package to read: the
/// model's own if it has just these, or else one in the cache.
std::filesystem::path tokenizerFolder(const std::filesystem::path &model,
                                      runtime::CompanionFiles files);

/// Likewise, for a run. One that goes on from an adapter takes that adapter's files, and later
/// those of the checkpoint that it has `continued`, which it trained with.
std::filesystem::path tokenizerOfRun(const recipe::Recipe &recipe,
                                     const std::filesystem::path &model,
                                     const std::optional<std::filesystem::path> &continued = {});

/// Those that a folder's files name, and the one with which its chat template ends a reply.
std::vector<int64_t> findStopIds(const std::filesystem::path &folder);

} // namespace lfc::driver
