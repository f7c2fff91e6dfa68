// transformers' fine-grained FP8 format: a matrix of F8_E4M3, and beside it NAME_scale_inv, which
// has a factor for each block. The blocks at the ends may be cut short.

#pragma once

#include "runtime/weights/Safetensors.h"

#include <filesystem>

namespace lfc::runtime {

/// Moves each FP8 matrix's scales out of `tensors`, and into the matrix. The folder's config.json
/// gives the size of a block. Throws InputError.
void attachBlockScales(StoredTensors &tensors, const std::filesystem::path &folder);

} // namespace lfc::runtime
