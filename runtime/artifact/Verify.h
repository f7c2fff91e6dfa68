#pragma once

#include "runtime/artifact/Artifact_generated.h"

#include <string>

namespace lfc::runtime {

/// Checks what Artifact.fbs promises beyond its types: indices, shapes, that every range and view
/// lies inside its arena, and that the members of a channel start the same things on it. The
/// FlatBuffer itself must be well formed. Throws InputError. What machine code does with its
/// arguments is beyond any check, and freedom from deadlock is the compiler's to prove.
void verifyArtifact(const schema::Artifact &artifact, const std::string &name);

} // namespace lfc::runtime
