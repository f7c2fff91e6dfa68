#pragma once

#include "runtime/artifact/Artifact_generated.h"

#include <string>

namespace lfc::runtime {

/// Checks what Artifact.fbs promises beyond its types: indices, shapes, and that every range and
/// view lies inside the arena. The FlatBuffer itself must be well formed. Throws InputError.
/// What machine code does with its arguments is beyond any check.
void verifyArtifact(const schema::Artifact &artifact, const std::string &name);

} // namespace lfc::runtime
