#pragma once

#include <filesystem>
#include <functional>
#include <vector>

namespace lfc::driver {

using FileTest = std::function<bool(const std::filesystem::path &)>;

/// Throws InputError if writing `output` would replace one of the command's inputs, by whatever
/// link. Each is a file or a folder, and need not exist. All files in a folder count, but for one
/// that `isEarlierResult` takes for the command's own.
void checkIsNoInput(const std::filesystem::path &output,
                    const std::vector<std::filesystem::path> &inputs,
                    const FileTest &isEarlierResult = nullptr);

/// Whether a file is an artifact, or is named as the compiler's outputs are.
bool mayBeArtifact(const std::filesystem::path &file);

} // namespace lfc::driver
