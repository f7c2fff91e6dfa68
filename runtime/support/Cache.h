// lfc's cache names each entry by a hash of all that it depends on, and publishes it by rename.

#pragma once

#include "runtime/support/Hash.h"
#include "runtime/support/Interruption.h"

namespace lfc {

/// A folder of the cache, created if need be. Throws InputError if it cannot be.
fs::path cacheFolder(std::string_view kind);

/// Hashes a sequence of fields; no two sequences run together into the same bytes.
class CacheKey {
public:
  void add(std::string_view field);
  /// Adds the file's content. Throws InputError if it cannot be read.
  void addFile(const fs::path &file);
  std::string name() const;

private:
  Hasher hasher;
};

/// A file or folder that is written beside its destination, and removed unless it is published.
struct Draft : OwnedPath {
  explicit Draft(const fs::path &destination);
  void publish() const { fs::rename(path(), destination); }

  const fs::path destination;
};

/// Creates or replaces a file in one step, with its folders. A link, device or pipe is written to.
void publishFile(const fs::path &file, std::string_view bytes);

} // namespace lfc
