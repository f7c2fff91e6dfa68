#include "runtime/support/Cache.h"

#include "runtime/support/Error.h"

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <random>

namespace lfc {
namespace {

fs::path cacheRoot() {
  for (auto [variable, below] :
       {std::pair{"LFC_CACHE", ""}, {"XDG_CACHE_HOME", "lfc"}, {"HOME", ".cache/lfc"}})
    if (const char *value = std::getenv(variable); value && *value)
      return fs::absolute(value) / below;
  throw InputError("there is no place for lfc's cache, as HOME is not set; set LFC_CACHE");
}

void writeThrough(const fs::path &file, std::string_view bytes, const fs::path &name) {
  std::ofstream stream(file, std::ios::binary);
  if (!stream)
    throw InputError("cannot create {}: {}", name.string(), std::strerror(errno));
  stream.write(bytes.data(), std::streamsize(bytes.size()));
  stream.close();
  if (!stream)
    throw RunError("cannot write {}: {}", name.string(), std::strerror(errno));
}

} // namespace

fs::path cacheFolder(std::string_view kind) {
  fs::path folder = cacheRoot() / kind;
  std::error_code error;
  fs::create_directories(folder, error);
  if (error)
    throw InputError("cannot create the cache folder {}: {}; set LFC_CACHE to a folder that you "
                     "can write",
                     folder.string(), error.message());
  return folder;
}

void CacheKey::add(std::string_view field) {
  uint64_t size = field.size();
  hasher.add(std::as_bytes(std::span(&size, 1)));
  hasher.add(std::as_bytes(std::span(field)));
}

void CacheKey::addFile(const fs::path &file) {
  InputFile input(file);
  add(std::to_string(input.size()));
  hasher.add(input);
}

std::string CacheKey::name() const { return fmt::format("{:016x}", hasher.value()); }

// A random suffix, since jobs on different machines may share a folder and a process id.
Draft::Draft(const fs::path &destination)
    : OwnedPath(fmt::format("{}.partial-{:08x}", destination.string(), std::random_device()())),
      destination(destination) {}

void publishFile(const fs::path &file, std::string_view bytes) {
  std::error_code ignored;
  fs::file_status status = fs::symlink_status(file, ignored);
  if (fs::exists(status) && !fs::is_regular_file(status))
    return writeThrough(file, bytes, file);
  fs::create_directories(file.parent_path(), ignored);
  Draft draft(file);
  writeThrough(draft.path(), bytes, file);
  uninterrupted([&] { draft.publish(); });
}

} // namespace lfc
