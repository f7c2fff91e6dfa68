// Moves a tensor's elements between f32 and the form that a rank's shard has them in.

#pragma once

#include "runtime/device/Device.h"
#include "runtime/weights/TensorTable.h"

#include <cstdint>
#include <span>

namespace lfc::runtime {

/// Sets the shard's elements from `first` on, each to the nearest value that it can hold. Other
/// tensors that are packed into the same words stay as they are. It takes no NF4.
void uploadValues(Device &device, const TensorTable::Entry &entry, uint64_t first,
                  std::span<const float> values);

/// The reverse, which is exact. It takes no base.
void downloadValues(Device &device, const TensorTable::Entry &entry, uint64_t first,
                    std::span<float> values);

} // namespace lfc::runtime
