// Writes Hugging Face folders, a tensor at a time. `type` is bf16, f16, f32, or `auto` for the
// least that loses nothing. Both return the type that they have written, and throw InputError.

#pragma once

#include "tools/lib/export/StoredModel.h"

namespace lfc::exporter {

/// With any adapter merged into its base.
std::string writeWholeModel(const StoredModel &model, const std::string &type,
                            const std::filesystem::path &to);

/// The adapter in the folder `adapter` alone, which then names `base` as its model.
std::string writeAdapter(const std::filesystem::path &adapter, const std::string &base,
                         const std::string &type, const std::filesystem::path &to);

} // namespace lfc::exporter
