#pragma once

#include "runtime/device/Device.h"
#include "runtime/weights/FilePlan.h"

#include <cstdint>
#include <filesystem>

namespace lfc::runtime {

/// Writes the tensors to new files in `folder`, syncs them, and returns their fingerprint. All
/// ranks call it together, and share its errors. Throws RunError rather than write a value that is
/// not finite.
uint64_t saveTensors(const std::filesystem::path &folder, const TensorTable &table, Device &device,
                     Job &job, const SaveLimits &limits = {});

} // namespace lfc::runtime
