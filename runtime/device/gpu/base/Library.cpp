#include "runtime/device/gpu/base/Library.h"

#include "runtime/support/Subprocess.h"

#include <dlfcn.h>
#include <fmt/ranges.h>
#include <link.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <set>
#include <sstream>
#include <utility>

namespace lfc::runtime::gpu {
namespace {

namespace fs = std::filesystem;

/// Set during `stampsOpenedBy`.
thread_local std::string *openedStamps = nullptr;

/// Not every library can say its version, and a file's real name, size and time serve for all.
std::string stampOf(const link_map &loaded) {
  std::error_code ignored;
  fs::path file = fs::canonical(*loaded.l_name ? loaded.l_name : "/proc/self/exe", ignored);
  return fmt::format("{} {} {}\n", file.string(), fs::file_size(file, ignored),
                     fs::last_write_time(file, ignored).time_since_epoch().count());
}

link_map *linkMapOf(void *library) {
  link_map *loaded = nullptr;
  return dlinfo(library, RTLD_DI_LINKMAP, static_cast<void *>(&loaded)) == 0 ? loaded : nullptr;
}

/// What follows `.so.` in the file's real name.
std::string versionInNameOf(void *library) {
  constexpr std::string_view mark = ".so.";
  std::error_code ignored;
  link_map *loaded = linkMapOf(library);
  std::string name = fs::canonical(loaded ? loaded->l_name : "", ignored).filename();
  size_t at = name.find(mark);
  return at == std::string::npos ? "" : name.substr(at + mark.size());
}

/// Those of the active virtualenv, of the active conda environment, LFC_PYTHON, and the path's.
std::vector<std::string> findPythons() {
  std::vector<std::string> names;
  for (auto [variable, below] : {std::pair{"VIRTUAL_ENV", "/bin/python"},
                                 {"CONDA_PREFIX", "/bin/python"},
                                 {"LFC_PYTHON", ""}})
    if (const char *value = std::getenv(variable); value && *value)
      names.push_back(std::string(value) + below);
  names.insert(names.end(), {"python3", "python"});

  std::vector<std::string> pythons;
  std::set<fs::path> folders; // the names in one folder are one Python
  for (const std::string &name : names)
    if (std::optional<std::string> found = findProgram(name);
        found && folders.insert(fs::path(*found).parent_path()).second)
      pythons.push_back(*found);
  return pythons;
}

/// Where pip puts a vendor's libraries: each `package`/*/lib on a Python's module path. That Python
/// is asked as a program, and there are none if it fails.
std::vector<std::string> libraryFoldersOf(const std::string &python,
                                          const std::string &package) try {
  std::istringstream lines(runCommand({python, "-c", "import sys; print(*sys.path, sep='\\n')"},
                                      std::chrono::seconds(30))
                               .output);
  std::vector<std::string> folders;
  for (std::string line; std::getline(lines, line);) {
    // The working folder is on the path as an empty line, and no code is to come from there.
    if (!line.starts_with('/'))
      continue;
    auto known = std::ssize(folders);
    std::error_code ignored;
    for (const fs::path &part : fs::directory_iterator(fs::path(line) / package, ignored))
      if (fs::is_directory(part / "lib", ignored))
        folders.push_back(part / "lib");
    std::sort(folders.begin() + known, folders.end());
  }
  return folders;
} catch (const std::runtime_error &) {
  return {};
}

} // namespace

Library::Library(Binding description, std::string name)
    : binding(std::move(description)), section(std::move(name)) {
  binding.text(section + ".files");
  binding.setEnvironment();
  open(binding.places(section + ".files"),
       fmt::format("the {} library of {}", section, binding.target), binding.adviceOnSdk());
}

Library::Library(const Binding &description, const std::string &name, const std::string &package,
                 std::string oldest)
    : binding(description), oldest(std::move(oldest)) {
  open(binding.inSdk(std::vector{name, "{sdk}/lib64/" + name}), package, "install it");
}

void Library::open(const std::vector<std::string> &places, std::string_view what,
                   std::string_view advice) {
  std::vector<std::string> tried;
  for (const std::string &place : places)
    if (tryToOpen(place, tried))
      return;
  if (section != "driver" && binding.has("sdk.python_package") && tryPythonPackages(places, tried))
    return;
  throw Absent("cannot open {}: looked for {}; {}", what, fmt::join(tried, ", "), advice);
}

bool Library::tryToOpen(const std::string &place, std::vector<std::string> &tried) {
  library = dlopen(place.c_str(), RTLD_NOW);
  if (library) {
    // To ask it would load its other files, whose names a newer copy's have too.
    if (std::string version = versionInNameOf(library);
        version.find('.') != std::string::npos && strverscmp(version.c_str(), oldest.c_str()) < 0) {
      dlclose(std::exchange(library, nullptr));
      tried.push_back(fmt::format("{} (which is version {})", place, version));
      return false;
    }
    file = place;
    if (openedStamps)
      *openedStamps += stamp();
    return true;
  }
  // The loader's words matter only where the file is there, and something else is wrong.
  std::string cause = dlerror();
  bool isMissing = cause.starts_with(place + ": cannot open shared object file: No such");
  tried.push_back(fmt::format("{}{}{}", place,
                              place.find('/') == std::string::npos ? " on LD_LIBRARY_PATH" : "",
                              isMissing ? "" : " (" + cause + ")"));
  return false;
}

bool Library::tryPythonPackages(const std::vector<std::string> &places,
                                std::vector<std::string> &tried) {
  const std::string &package = binding.text("sdk.python_package");
  for (const std::string &python : findPythons()) {
    std::vector<std::string> folders = libraryFoldersOf(python, package);
    for (const std::string &name : places)
      for (const std::string &folder : folders) {
        std::string place = fmt::format("{}/{}", folder, name);
        if (std::error_code ignored; name.find('/') == std::string::npos &&
                                     fs::exists(place, ignored) && tryToOpen(place, tried))
          return true;
      }
    tried.push_back(fmt::format("{}/*/lib in the packages of {}", package, python));
  }
  return false;
}

std::string Library::stamp() const {
  link_map *loaded = linkMapOf(library);
  return loaded ? stampOf(*loaded) : file;
}

std::string Library::stampsOpenedBy(const std::function<void()> &work) {
  std::string stamps;
  openedStamps = &stamps;
  try {
    work();
  } catch (...) {
    openedStamps = nullptr;
    throw;
  }
  openedStamps = nullptr;
  return stamps;
}

std::string stampOfRuntime() {
  Dl_info symbol = {};
  void *loaded = nullptr;
  dladdr1(reinterpret_cast<void *>(&stampOf), &symbol, &loaded, RTLD_DL_LINKMAP);
  return loaded ? stampOf(*static_cast<link_map *>(loaded)) : "";
}

Library::Symbol Library::firstOf(std::span<const std::string> names, std::string_view key) const {
  for (const std::string &name : names)
    if (void *address = dlsym(library, name.c_str()))
      return {address};
  throw InputError(
      "{} lacks the function {}; update it{}", file, fmt::join(names, " or "),
      key.empty() ? ""
                  : fmt::format(", or correct {} in the description of {}", key, binding.target));
}

Library::Symbol Library::required(std::string_view role) const {
  std::string key = fmt::format("{}.symbols.{}", section, role);
  binding.text(key);
  return firstOf(binding.list(key), key);
}

Library::Symbol Library::optional(std::string_view role) const {
  return binding.has(fmt::format("{}.symbols.{}", section, role)) ? required(role) : Symbol{};
}

int Library::value(std::string_view name) const {
  return binding.number(fmt::format("{}.values.{}", section, name));
}

} // namespace lfc::runtime::gpu
