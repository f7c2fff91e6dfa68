#pragma once

#include "runtime/support/Cache.h"

namespace lfc {

/// Where the `option`'s DIR leads. Throws InputError unless that is new or empty.
fs::path checkNewFolder(const std::string &output, const char *option = "-o");

/// A command's output folder, whose contents appear by rename once all are written. A folder that
/// exists is filled and not replaced, as it may be a mount point or someone's working directory.
class NewFolder {
public:
  explicit NewFolder(const std::string &output, const char *option = "-o");

  const fs::path &path() const { return draft.path(); }
  /// Puts everything in it on disk first, whichever process wrote it.
  void publish() const;

private:
  void moveEntries() const;

  fs::path destination;
  bool isInPlace;
  Draft draft;
};

} // namespace lfc
