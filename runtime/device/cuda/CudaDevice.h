#pragma once

#include "runtime/device/Device.h"

namespace lfc::runtime::cuda {

std::unique_ptr<Device> openCudaDevice(const schema::Artifact &artifact, Job &job);
std::optional<DetectedGpu> detectCudaGpu();

} // namespace lfc::runtime::cuda
