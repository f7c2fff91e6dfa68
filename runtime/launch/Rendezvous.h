#pragma once

#include "runtime/ranks/Launcher.h"

#include <filesystem>
#include <string>

namespace lfc::runtime {

/// Rank 0's `text` on all ranks, through the output folder, for ranks that cannot talk yet. Throws
/// InputError if they do not all come within LFC_JOIN_SECONDS.
std::string shareThroughFolder(const Launcher &launcher, const std::filesystem::path &output,
                               const std::string &text);

} // namespace lfc::runtime
