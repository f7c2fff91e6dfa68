#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace lfc::exporter {

/// Those of `ids` that the folder's model cannot tell from another token. Tokens that were never a
/// target all got the same gradients, so their rows of the head lie together, and no change to the
/// layers makes one of them likelier than the rest. Throws InputError.
std::vector<int64_t> findUnlearntTokens(const std::filesystem::path &folder,
                                        const std::vector<int64_t> &ids);

} // namespace lfc::exporter
