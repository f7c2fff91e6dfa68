#pragma once

#include "runtime/device/Device.h"

namespace lfc::runtime::gpu {

std::unique_ptr<Device> openGpuDevice(const schema::Artifact &artifact, Job &job);

/// Throws InputError unless this machine has the collective library, and a GPU for each rank.
void checkRoomForAllRanks(const schema::Artifact &artifact);

} // namespace lfc::runtime::gpu
