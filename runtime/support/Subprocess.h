#pragma once

#include "runtime/support/Error.h"
#include "runtime/support/Interruption.h"

#include <chrono>
#include <csignal>
#include <optional>
#include <vector>

namespace lfc {

// A command runs with no shell, and its program is sought on PATH.

struct NotStarted : InputError {
  NotStarted(const std::string &program, const char *reason)
      : InputError("{} does not start: {}", program, reason), reason(reason) {}

  std::string reason;
};

/// A file without a name. Unlike a pipe it needs nobody to drain it, and keeps nobody waiting for
/// what a child leaves running.
struct MemoryFile : Descriptor {
  explicit MemoryFile(std::string_view content = {});

  std::string path() const { return fmt::format("/proc/self/fd/{}", get()); }
  std::string content() const { return readFile(path()); }
};

struct SpawnOptions {
  std::string_view input;
  /// Whether standard error stays this process's, rather than joining the output.
  bool sharesErrors = false;
  /// If set, the child has a session of its own, which the terminal's signals do not reach, and
  /// starts with just these signals blocked.
  std::optional<sigset_t> detachedMask;
  /// NAME=VALUE, for the child alone.
  std::string variable;
  /// The names of variables that the child does not get.
  std::vector<std::string> hidden;
};

/// Starts a child that the caller must wait for. Throws NotStarted.
pid_t spawn(std::vector<std::string> command, const MemoryFile &output,
            const SpawnOptions &options = {});

struct Ended {
  int status = 0; ///< as a shell gives it: 128 and more for a signal
  int signal = 0; ///< the one that ended it, if any
  std::string output;
};

/// Spawns a child and waits for it. It is killed at the `limit`.
Ended runCommand(const std::vector<std::string> &command,
                 std::optional<std::chrono::seconds> limit = {}, const SpawnOptions &options = {});

/// A child that answers each line of its input with one of its output. It shares standard error,
/// and has a session of its own, all of whose group ends with this object.
class Coprocess {
public:
  /// Throws NotStarted.
  Coprocess(std::vector<std::string> command, std::vector<std::string> hiddenVariables);
  Coprocess(Coprocess &&) = delete;
  ~Coprocess();

  /// Empty if the child has ended. Waiting counts as progress, so the child must limit its own
  /// time.
  std::optional<std::string> ask(std::string line);

private:
  Descriptor socket;
  pid_t child = 0;
};

/// Replaces this process. Throws NotStarted.
[[noreturn]] void becomeCommand(std::vector<std::string> command);

inline fs::path thisProgram() { return fs::read_symlink("/proc/self/exe"); }

/// The program that a path names, or that PATH has under a plain name.
std::optional<std::string> findProgram(const std::string &name);

/// A new folder under TMPDIR, which is removed with all that it holds.
struct TemporaryFolder : OwnedPath {
  TemporaryFolder();
  fs::path operator/(const fs::path &name) const { return path() / name; }
};

} // namespace lfc
