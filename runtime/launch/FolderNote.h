#pragma once

#include "runtime/ranks/Launcher.h"

#include <ctime>
#include <filesystem>

namespace lfc::runtime {

/// A short-lived file that only those can read who see the same output folder. If the folder does
/// not exist yet, the note lies in its nearest ancestor that does. It leaves no trace, even in that
/// folder's time of change.
class FolderNote {
public:
  /// Both throw InputError.
  FolderNote(const std::filesystem::path &output, const std::string &name, std::string_view text);
  void rewrite(std::string_view text);

  FolderNote(FolderNote &&) = delete;
  ~FolderNote();

  static std::optional<std::string> read(const std::filesystem::path &output,
                                         const std::string &name);

private:
  std::filesystem::path output, file;
  timespec folderTime = {};
};

/// Unlike any other that is drawn, here or elsewhere.
std::string uniqueToken();

/// Rank 0's `text` on all ranks, through the output folder, for ranks that cannot talk yet. Throws
/// InputError if they do not all come within LFC_JOIN_SECONDS.
std::string shareThroughFolder(const Launcher &launcher, const std::filesystem::path &output,
                               const std::string &text);

} // namespace lfc::runtime
