#pragma once

#include "tools/lfc/Model.h"

namespace lfc::driver {

/// In a Megatron checkpoint that lfc wrote, the folder with the model's config and tokenizer.
inline constexpr const char *folderOfConfig = "huggingface";

/// The folder in the cache that has an adapter merged into its base, with nothing rounded.
std::filesystem::path mergeIntoCache(const TrainedModel &model);

} // namespace lfc::driver
