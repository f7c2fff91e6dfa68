#include "runtime/launch/FolderNote.h"

#include "runtime/support/Error.h"
#include "runtime/support/File.h"
#include "runtime/support/Hash.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <fstream>
#include <random>

namespace lfc::runtime {
namespace {

/// Without a slash at the end.
fs::path normalised(const fs::path &output) { return (fs::absolute(output) / "").parent_path(); }

/// The name depends on the way down to the output, so notes for its siblings are not taken for it.
fs::path placeIn(const fs::path &ancestor, const fs::path &output, const std::string &name) {
  uint64_t way = hashText(output.lexically_relative(ancestor).native());
  return ancestor / fmt::format(".lfc-note-{:016x}", hashText(name, way));
}

} // namespace

FolderNote::FolderNote(const fs::path &given, const std::string &name, std::string_view text)
    : output(normalised(given)) {
  fs::path folder = output;
  struct stat facts = {};
  while (stat(folder.c_str(), &facts) != 0 && folder.has_relative_path())
    folder = folder.parent_path();
  folderTime = facts.st_mtim;
  file = placeIn(folder, output, name);
  rewrite(text);
}

void FolderNote::rewrite(std::string_view text) {
  std::string draft = file.string() + ".partial";
  std::ofstream stream(draft, std::ios::binary);
  stream << text;
  stream.close();
  if (stream && rename(draft.c_str(), file.c_str()) == 0)
    return;
  const char *reason = std::strerror(errno);
  unlink(draft.c_str());
  throw InputError("output: cannot write to {}: {}; name another output", output.string(), reason);
}

FolderNote::~FolderNote() {
  unlink(file.c_str());
  std::array<timespec, 2> times = {timespec{.tv_nsec = UTIME_OMIT}, folderTime};
  utimensat(AT_FDCWD, file.parent_path().c_str(), times.data(), 0);
}

std::optional<std::string> FolderNote::read(const fs::path &given, const std::string &name) {
  fs::path output = normalised(given);
  for (fs::path folder = output;; folder = folder.parent_path()) {
    // Opening the folder makes an NFS client forget that it found no such file before.
    Descriptor refresh(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (std::ifstream stream{placeIn(folder, output, name), std::ios::binary})
      return std::string(std::istreambuf_iterator<char>(stream), {});
    if (!folder.has_relative_path())
      return std::nullopt;
  }
}

std::string uniqueToken() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

} // namespace lfc::runtime
