#pragma once

#include "runtime/device/Device.h"

namespace lfc::runtime::gpu {

std::unique_ptr<Device> openGpuDevice(const schema::Artifact &artifact, Job &job);

/// Throws InputError unless this machine has the collective library, and a GPU for each rank.
void checkRoomForAllRanks(const schema::Artifact &artifact);

/// Given a text on rank 0, and an empty one elsewhere, returns rank 0's on all ranks.
using ShareText = std::function<std::string(const std::string &)>;

/// A job whose messages go through the ranks' GPUs, so that it needs no MPI.
std::unique_ptr<Job> openGpuJob(const schema::Artifact &artifact, int rank, int size,
                                const ShareText &share);

} // namespace lfc::runtime::gpu
