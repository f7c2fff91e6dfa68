// The cache's token files. An entry is named by all that went into it, and is sealed by a hash of
// its own files, which is written last.

#pragma once

#include "runtime/artifact/Objectives.h"

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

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

} // namespace lfc::driver
