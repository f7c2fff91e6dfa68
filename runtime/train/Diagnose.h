#pragma once

#include "runtime/device/Device.h"

namespace lfc::runtime {

/// Has `takeStep` repeat a step that was not finite, and looks at the operands of each matmul and
/// attention. Returns a sentence that names the first that is not finite; or none if the device
/// cannot show them. All ranks call it together.
std::string findFirstBadTensor(const schema::Artifact &artifact, Device &device, Job &job,
                               const std::function<void()> &takeStep);

} // namespace lfc::runtime
