#include "tools/lfc/Data.h"

#include "runtime/data/Samples.h"
#include "runtime/support/Cache.h"

#include <fnmatch.h>
#include <glob.h>

#include <algorithm>

namespace lfc::driver {
namespace {

/// The prefix that names a token file's set. MindSpeed's sets have several files.
std::string prefixOf(const fs::path &file) {
  std::string prefix = fs::path(file).replace_extension();
  size_t key = prefix.rfind("_packed_");
  return key != std::string::npos && prefix.ends_with("_document") ? prefix.substr(0, key) : prefix;
}

bool isTokenFile(const fs::path &file) {
  return file.extension() == ".bin" || file.extension() == ".idx";
}

bool hasSamples(const std::string &prefix) {
  return std::ranges::any_of(
      std::array{schema::Objective::Sft, schema::Objective::Dpo, schema::Objective::Grpo},
      [&](auto objective) {
        return fs::exists(runtime::tokenFilesOf(prefix, objective).front() + ".idx");
      });
}

std::vector<fs::path> filesBelow(const std::string &key, const fs::path &folder) {
  std::vector<fs::path> files;
  fs::recursive_directory_iterator walk(folder, fs::directory_options::follow_directory_symlink);
  for (const fs::directory_entry &entry : walk) {
    if (entry.path().filename().string().starts_with('.'))
      walk.disable_recursion_pending();
    else if (entry.is_regular_file())
      files.push_back(entry.path());
    else if (!entry.is_directory())
      throw InputError("{}: {} is a broken link or no regular file; remove it from the folder", key,
                       entry.path().string());
  }
  if (files.empty())
    throw InputError("{}: the folder {} holds no files", key, folder.string());
  std::ranges::sort(files);
  return files;
}

std::vector<fs::path> filesMatching(const std::string &key, const std::string &pattern) {
  glob_t found = {};
  glob(pattern.c_str(), GLOB_NOSORT | GLOB_BRACE, nullptr, &found);
  std::vector<fs::path> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc), files;
  globfree(&found);
  if (paths.empty())
    throw InputError("{}: no file matches {}", key, pattern);
  std::ranges::sort(paths);
  for (const fs::path &path : paths)
    std::ranges::copy(fs::is_directory(path) ? filesBelow(key, path) : std::vector{path},
                      std::back_inserter(files));
  return files;
}

DataSet findDataSet(const std::string &key, const std::string &path) try {
  DataSet set{key, path};
  if (path == "random")
    return set;
  if (path.ends_with('/') && !fs::is_directory(path))
    throw InputError("{}: there is no folder {}; for a file or for token files, drop the slash",
                     key, path);
  bool hasBin = fs::exists(path + ".bin"), hasIdx = fs::exists(path + ".idx");
  if ((hasBin && hasIdx) || hasSamples(path))
    return set;
  if (fs::is_directory(path))
    set.files = filesBelow(key, path);
  else if (fs::is_regular_file(path))
    set.files = {path};
  else if (hasBin || hasIdx)
    throw InputError("{0}: {1}{2} is missing; token files come as a pair, with {1}{3}", key, path,
                     hasBin ? ".idx" : ".bin", hasBin ? ".bin" : ".idx");
  else if (fs::exists(path))
    throw InputError("{}: {} is a pipe or device; save the text to a file", key, path);
  else if (path.find_first_of("*?[{") != std::string::npos)
    set.files = filesMatching(key, path);
  else
    throw InputError("{0}: there is no file or folder {1}, nor token files {1}.bin and .idx", key,
                     path);
  if (!fs::exists(path) && std::ranges::all_of(set.files, isTokenFile))
    for (const fs::path &file : std::exchange(set.files, {}))
      if (std::ranges::count(set.shards, prefixOf(file)) == 0)
        set.shards.push_back(prefixOf(file));
  if (!fs::is_directory(path)) // not all of a folder's files are read
    for (const fs::path &file : set.files)
      checkIsReadable(key, file);
  return set;
} catch (const fs::filesystem_error &error) {
  throw InputError("{}: cannot read {}: {}", key, path, error.code().message());
}

} // namespace

std::vector<DataSet> findDataSets(const runtime::DataOptions &data) {
  if (data.paths.empty())
    throw InputError(
        "data.path is not set; add data.path=FILE to the command, or set it in the "
        "recipe. It is a file of text or records, a folder or glob of them, or a .bin/.idx prefix");
  std::vector<DataSet> sets;
  sets.reserve(data.paths.size() + 1);
  for (const runtime::WeightedPath &entry : data.paths)
    sets.push_back(findDataSet("data.path", entry.path));
  if (data.validationPath)
    sets.push_back(findDataSet("data.validation", *data.validationPath));
  return sets;
}

void checkIsReadable(const std::string &key, const fs::path &file) {
  if (fnmatch("*.@(zip|7z|rar|tgz|tar?(.gz|.bz2|.xz|.zst))", file.c_str(),
              FNM_CASEFOLD | FNM_EXTMATCH) == 0)
    throw InputError("{}: {} is an archive; unpack it first", key, file.string());
  if (isTokenFile(file))
    throw InputError("{}: these files are read as text, but {} is a token file; use its prefix, {}",
                     key, file.string(), prefixOf(file));
}

DataSet withoutOutputs(DataSet set, const fs::path &output) {
  auto isWithin = [](const fs::path &path, const fs::path &folder) {
    fs::path way = fs::absolute(path).lexically_normal().lexically_relative(folder);
    return !way.empty() && *way.begin() != "..";
  };
  for (const fs::path &own : {output, cacheFolder("tokens").parent_path()})
    if (fs::path folder = fs::absolute(own).lexically_normal(); !isWithin(set.path, folder))
      std::erase_if(set.files, [&](const fs::path &file) { return isWithin(file, folder); });
  if (set.files.empty())
    throw InputError("{}: {} has only files that lfc wrote; name the data", set.key, set.path);
  return set;
}

void replaceDataPaths(recipe::Settings &settings, const std::vector<DataSet> &sets,
                      const std::function<std::string(const DataSet &)> &prefixOf) {
  auto set = sets.begin();
  auto replace = [&](recipe::Node &path) {
    path.text = recipe::literalPath(prefixOf(*set++)).text;
    path.quoted = false;
  };
  recipe::Node paths = settings.written("data.path");
  if (paths.kind == recipe::Node::Kind::Scalar)
    replace(paths);
  for (recipe::Node &entry : paths.children)
    replace(entry.children.empty()
                ? entry
                : *std::ranges::find(entry.children, "path", &recipe::Node::key));
  settings.set("data.path", paths);

  if (set != sets.end())
    settings.set("data.validation", recipe::literalPath(prefixOf(*set)));
}

} // namespace lfc::driver
