#pragma once

#include "tools/lib/export/MergeAdapter.h"

namespace lfc::exporter {

/// The set of tensors `stem` in a folder; given a model's `names`, with its experts as published.
/// Throws InputError if it is quantized in a way that lfc does not decode.
MergedTensors listForExport(const std::filesystem::path &folder, const std::string &stem,
                            CompiledNames *names = nullptr);

/// The type that loses nothing: bf16 or f16 where all weights are stored so and stay as they are,
/// and else f32.
std::string exactType(const MergedTensors &tensors);

/// Writes them with the weights as `type`: bf16, f16 or f32. Throws InputError, also for a value
/// that the type cannot hold.
void exportTensors(const MergedTensors &tensors, const std::string &stem,
                   const std::filesystem::path &to, const std::string &type);

} // namespace lfc::exporter
