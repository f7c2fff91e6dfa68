#include "tools/lfc/TokenCache.h"

#include "runtime/data/Samples.h"
#include "runtime/support/Cache.h"

#include <algorithm>
#include <fstream>

namespace lfc::driver {
namespace {

constexpr const char *sealEnding = ".sum", *imagesEnding = ".images.txt";

/// Those that are there, but for the seal.
std::vector<std::string> filesOf(const std::string &prefix, schema::Objective objective) {
  std::vector<std::string> files = {prefix + ".report.txt", prefix + imagesEnding};
  for (const std::string &pair : runtime::tokenFilesOf(prefix, objective))
    files.insert(files.end(), {pair + ".bin", pair + ".idx"});
  std::erase_if(files, [](const std::string &file) { return !isFile(file); });
  return files;
}

std::string sealOf(const std::string &prefix, schema::Objective objective) {
  CacheKey seal;
  for (const std::string &file : filesOf(prefix, objective)) {
    seal.add(file.substr(prefix.size()));
    seal.addFile(file);
  }
  return seal.name();
}

/// Only the records name the images, so they are not in the entry's name. It lists each with the
/// hash of the bytes that were decoded, or with `none`.
bool hasSameImages(const std::string &prefix) {
  auto hashOf = [](const std::string &image) -> std::string {
    try {
      return fmt::format("{:016x}", hashText(readFile(image)));
    } catch (const InputError &) {
      return "none";
    }
  };
  std::ifstream list(prefix + imagesEnding);
  for (std::string hash, image; list >> hash && list.ignore() && std::getline(list, image, '\0');)
    if (hashOf(image) != hash)
      return false;
  return true;
}

bool isSound(const std::string &prefix, schema::Objective objective) {
  if (!isFile(prefix + sealEnding))
    return false;
  if (readFile(prefix + sealEnding) == sealOf(prefix, objective))
    return hasSameImages(prefix);
  fmt::print(stderr, "the cached tokens {} are damaged, and are made again\n", prefix);
  return false;
}

/// These tell of a file that was changed and then changed back, which its content does not.
std::vector<FileStamp> stampsOf(const TokenSources &sources) {
  std::vector<FileStamp> stamps;
  std::ranges::transform(sources.files, std::back_inserter(stamps),
                         [](const fs::path &file) { return FileStamp::of(file.c_str()); });
  return stamps;
}

void publish(const std::string &draft, const std::string &prefix, schema::Objective objective) {
  std::string seal = sealOf(draft, objective);
  for (const std::string &file : filesOf(prefix, objective))
    if (!isFile(draft + file.substr(prefix.size())))
      fs::remove(file);
  for (const std::string &file : filesOf(draft, objective))
    fs::rename(file, prefix + file.substr(draft.size()));
  publishFile(prefix + sealEnding, seal);
}

} // namespace

std::string cachedTokens(schema::Objective objective, const std::function<TokenSources()> &identify,
                         const std::function<void(const std::string &prefix)> &write) {
  TokenSources sources = identify();
  for (bool isRetry = false;; isRetry = true) {
    std::string prefix = cacheFolder("tokens") / sources.name;
    if (isSound(prefix, objective))
      return prefix;
    Draft folder(prefix);
    std::string draft = folder.path() / "tokens";
    std::vector<FileStamp> before = stampsOf(sources);
    write(draft);

    TokenSources now = identify();
    std::vector<FileStamp> after = stampsOf(now);
    if (now.name == sources.name && after == before) {
      publish(draft, prefix, objective);
      return prefix;
    }
    auto index = static_cast<size_t>(std::ranges::mismatch(after, before).in1 - after.begin());
    std::string changed = index < after.size() ? now.files[index].string() : "a file";
    if (isRetry)
      throw InputError(
          "{} keeps changing while it is read; wait until it is written, or name a copy", changed);
    fmt::print(stderr, "{} changed while it was read, so it is read again\n", changed);
    sources = std::move(now);
  }
}

} // namespace lfc::driver
