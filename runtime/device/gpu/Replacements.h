#pragma once

#include "runtime/device/Slots.h"
#include "runtime/device/gpu/base/GpuInfo.h"
#include "runtime/ranks/Job.h"

namespace lfc::runtime::gpu {

/// Decides which of an artifact's replacements run, by trials or by the cache of earlier ones, and
/// warns of each that has failed. Kernels round differently, and replicas must not drift apart, so
/// the first rank of each pipeline rank tries them, and all ranks get the same choices.
///
/// All ranks call it together, before they allocate their arenas.
TileChoices chooseReplacements(const schema::Artifact &artifact, Job &job, const GpuInfo &info);

} // namespace lfc::runtime::gpu
