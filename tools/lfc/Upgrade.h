#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace lfc::driver {

/// Compiles an artifact of an earlier format again, or a staged folder's, and keeps the old file
/// beside it. `overrides` are KEY=VALUE.
void upgrade(std::filesystem::path artifact, const std::vector<std::string> &overrides);

} // namespace lfc::driver
