// The cache's token files. An entry is named by all that went into it, and is sealed by a hash of
// its own files, which is written last.

#pragma once

#include "tools/lfc/Data.h"

#include <nlohmann/json_fwd.hpp>

namespace lfc::driver {

struct TokenSources {
  /// A hash of the settings and of the files' content.
  std::string name;
  std::vector<std::filesystem::path> files;
};

/// The prefix of the entry that `identify` names. Unless that is sound, `write` makes it under the
/// prefix that it is given. Its work is kept only if no source changed meanwhile, so the name
/// stands for the bytes that it read. Throws InputError if they keep changing.
std::string cachedTokens(schema::Objective objective, const std::function<TokenSources()> &identify,
                         const std::function<void(const std::string &prefix)> &write);

/// The checkpoint from whose position in the data the run will go on, if any. A staged run has a
/// new output.
std::optional<std::filesystem::path> continuedCheckpoint(const runtime::RunOptions &run,
                                                         bool isStaged);

// A resume needs the tokens that its run began with. The cache's format 2 had other rules for chats
// and folders, so a run that began on it goes on with that format's entry.

/// The prefix of the entry of format 2 that the checkpoint was trained on, if the cache still has
/// it, and it was made of these very files and `settings`.
std::optional<std::string> findEarlierTokens(const std::filesystem::path &checkpoint,
                                             const DataSet &set, const nlohmann::json &settings,
                                             const recipe::Recipe &recipe,
                                             const std::filesystem::path &modelFolder);

} // namespace lfc::driver
