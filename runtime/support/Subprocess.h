#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace lfc {

struct Ended {
  int status = 0;     ///< as a shell gives it: 128 and more for a signal
  std::string output; ///< standard output and error together
};

/// Runs a program, with no shell. Throws InputError if it does not start. It is killed at the
/// `limit`.
Ended runCommand(std::vector<std::string> command, std::optional<std::chrono::seconds> limit = {},
                 const std::filesystem::path &input = "/dev/null");

/// The program that a path names, or that PATH has under a plain name.
std::optional<std::string> findProgram(const std::string &name);

/// A new folder under TMPDIR, which is removed with all that it holds.
class TemporaryFolder {
public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder &) = delete;
  TemporaryFolder &operator=(const TemporaryFolder &) = delete;
  ~TemporaryFolder();

  std::filesystem::path operator/(const std::filesystem::path &name) const { return path / name; }

private:
  std::filesystem::path path;
};

} // namespace lfc
