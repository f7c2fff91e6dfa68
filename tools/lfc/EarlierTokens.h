// A resume needs the tokens that its run began with. The cache's format 2 had other rules for chats
// and folders, so a run that began on it goes on with that format's entry.

#pragma once

#include "tools/lfc/Data.h"

#include <nlohmann/json_fwd.hpp>

#include <optional>

namespace lfc::driver {

/// The checkpoint from whose row the run will go on, if any. A staged run has a new output.
std::optional<std::filesystem::path> continuedCheckpoint(const runtime::RunOptions &run,
                                                         bool isStaged);

/// The prefix of the entry of format 2 that the checkpoint was trained on, if the cache still has
/// it, and it was made of these very files and `settings`.
std::optional<std::string> findEarlierTokens(const std::filesystem::path &checkpoint,
                                             const DataSet &set, const nlohmann::json &settings,
                                             const recipe::Recipe &recipe,
                                             const std::filesystem::path &modelFolder);

} // namespace lfc::driver
