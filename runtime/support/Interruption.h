// What a command must not leave behind when SIGINT, SIGTERM or SIGHUP ends it.

#pragma once

#include "runtime/support/File.h"

#include <sys/types.h>

#include <functional>
#include <variant>

namespace lfc {

/// From now on, those signals end the listed child processes, remove the listed paths, and only
/// then end the program. It is for a program's `main`: a library leaves signals alone.
void cleanUpOnSignals();

/// As SIGHUP is under nohup, and must then stay.
bool ignoresSignal(int number);

using Leftover = std::variant<fs::path, pid_t>;

void listLeftover(const Leftover &leftover);
/// Starts a child and lists it, so that no signal finds it unlisted.
pid_t listNewChild(const std::function<pid_t()> &start);
/// For a path that is gone, or a child that was waited for. After a signal it does not return.
void unlistLeftover(const Leftover &leftover);

/// A file or folder that is removed with its owner, or at a signal.
class OwnedPath {
public:
  explicit OwnedPath(fs::path path) : owned(std::move(path)) { listLeftover(owned); }
  OwnedPath(OwnedPath &&) = delete;
  ~OwnedPath();

  const fs::path &path() const { return owned; }

private:
  fs::path owned;
};

/// Runs `work` wholly before any cleaning up, or not at all. It must list and unlist nothing.
void uninterrupted(const std::function<void()> &work);

} // namespace lfc
