#pragma once

#include "runtime/artifact/Artifact_generated.h"

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace lfc::runtime {

/// An artifact in memory, whose every index, offset and shape has been verified.
class ArtifactFile {
public:
  /// Both throw InputError for a foreign, damaged, inconsistent, too old or too new file.
  static ArtifactFile load(const std::filesystem::path &path);
  /// `name` stands for the file in messages.
  static ArtifactFile fromBytes(std::string_view bytes, const std::string &name);

  const schema::Artifact &operator*() const { return *schema::GetArtifact(words.data()); }
  const schema::Artifact *operator->() const { return &**this; }

private:
  ArtifactFile() = default;

  std::vector<uint64_t> words; ///< the FlatBuffer, aligned for its widest scalar
};

/// What an artifact of any version up to this one was compiled from.
struct ArtifactSource {
  uint32_t version = 0;
  std::string recipe, config, target, precision;

  /// Throws InputError for a foreign, damaged or too new file.
  static ArtifactSource load(const std::filesystem::path &path);
};

/// The bytes of an artifact file: a finished FlatBuffer and its checksum.
std::string sealArtifact(std::string_view flatBuffer);

/// Checks what Artifact.fbs promises beyond its types: indices, shapes, that every range and view
/// lies inside its arena, and that the members of a channel start the same things on it. The
/// FlatBuffer itself must be well formed. Throws InputError. What machine code does with its
/// arguments is beyond any check, and freedom from deadlock is the compiler's to prove.
void verifyArtifact(const schema::Artifact &artifact, const std::string &name);

} // namespace lfc::runtime
