#include "runtime/device/gpu/base/PythonPackages.h"

#include "runtime/support/Subprocess.h"

#include <algorithm>
#include <cstdlib>
#include <set>
#include <sstream>

namespace lfc::runtime::gpu {
namespace fs = std::filesystem;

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

} // namespace lfc::runtime::gpu
