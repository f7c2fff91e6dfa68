#pragma once

#include "runtime/artifact/Artifact_generated.h"
#include "runtime/ranks/Job.h"

#include <memory>

namespace lfc::runtime::gpu {

/// Given a text on rank 0, and an empty one elsewhere, returns rank 0's on all ranks.
using ShareText = std::function<std::string(const std::string &)>;

/// A job whose messages go through the ranks' GPUs, so that it needs no MPI.
std::unique_ptr<Job> openGpuJob(const schema::Artifact &artifact, int rank, int size,
                                const ShareText &share);

} // namespace lfc::runtime::gpu
