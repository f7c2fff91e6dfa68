#include "tools/lib/NewFolder.h"

#include "runtime/checkpoint/RunFolder.h"
#include "runtime/support/Error.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace lfc {
namespace {

/// The root of a new disk has lost+found, and is empty all the same.
std::vector<fs::path> entriesOf(const fs::path &folder) {
  std::vector<fs::path> entries;
  for (const fs::path &entry : fs::directory_iterator(folder))
    if (entry.filename() != "lost+found")
      entries.push_back(entry);
  return entries;
}

} // namespace

fs::path checkNewFolder(const std::string &output, const char *option) {
  if (output.empty())
    throw InputError("{} needs the name of a folder", option);
  std::error_code ignored;
  if (fs::exists(output, ignored) && !(fs::is_directory(output) && entriesOf(output).empty()))
    throw InputError("{} {}: it exists and is no empty folder; remove it, or choose another",
                     option, output);
  fs::path destination = fs::weakly_canonical(fs::absolute(output));
  return destination.has_filename() ? destination : destination.parent_path();
}

NewFolder::NewFolder(const std::string &output, const char *option)
    : destination(checkNewFolder(output, option)), isInPlace(fs::is_directory(destination)),
      draft(isInPlace ? destination / "lfc" : destination) {
  std::error_code error;
  fs::create_directories(draft.path(), error);
  if (error)
    throw InputError("{} {}: cannot create it: {}", option, output, error.message());
}

void NewFolder::publish() const {
  for (const fs::directory_entry &entry : fs::recursive_directory_iterator(path())) {
    if (entry.is_directory()) {
      syncFolder(entry.path());
      continue;
    }
    Descriptor file(open(entry.path().c_str(), O_RDONLY | O_CLOEXEC));
    if (!file || fsync(file.get()) != 0)
      throw RunError("cannot write {}: {}", entry.path().string(), std::strerror(errno));
  }
  syncFolder(path());
  // A checkpoint that it lies in would take it along when it is pruned.
  for (fs::path above = destination; above.has_relative_path(); above = above.parent_path())
    runtime::keepCheckpoint(above);
  uninterrupted([&] { isInPlace ? moveEntries() : draft.publish(); });
}

void NewFolder::moveEntries() const {
  std::vector<fs::path> entries = entriesOf(path());
  for (const fs::path &entry : entries)
    if (fs::path taken = destination / entry.filename(); fs::exists(fs::symlink_status(taken)))
      throw RunError("{} appeared while lfc wrote its own; choose another folder", taken.string());
  // The files that say what a folder is come last, so that a part of one never passes for it.
  std::ranges::partition(entries, [](const fs::path &entry) {
    return entry.extension() != ".json" && entry.extension() != ".yaml";
  });
  for (const fs::path &entry : entries)
    fs::rename(entry, destination / entry.filename());
  syncFolder(destination);
}

} // namespace lfc
