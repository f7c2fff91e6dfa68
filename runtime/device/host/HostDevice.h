#pragma once

#include "runtime/device/Device.h"
#include "runtime/device/host/vector/VectorRoutines.h"

namespace lfc::runtime::host {

/// With this machine's fastest routines, on this rank's share of its processors.
std::unique_ptr<Device> openHostDevice(const schema::Artifact &artifact, Job &job);

/// For an artifact of one rank.
std::unique_ptr<Device> openHostDevice(const schema::Artifact &artifact,
                                       const VectorRoutines &routines, int threads);

} // namespace lfc::runtime::host
