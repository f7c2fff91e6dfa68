// An artifact for a vendor's own compiler carries its kernels as source, until a machine that has
// the compiler finishes it.

#pragma once

#include "runtime/artifact/Artifact_generated.h"

#include <string>

namespace lfc::runtime {

/// Whether it has kernels that are only source.
bool isUnfinished(const schema::Artifact &artifact);

/// The bytes of an artifact file, with all its source compiled afresh. Throws `gpu::Absent` where
/// the compiler is missing, and InputError if that fails or there is no source.
std::string finishArtifact(const schema::Artifact &artifact);

} // namespace lfc::runtime
