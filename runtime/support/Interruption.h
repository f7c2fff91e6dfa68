// What a command must not leave behind when SIGINT, SIGTERM or SIGHUP ends it.

#pragma once

#include <sys/types.h>

#include <filesystem>
#include <functional>
#include <variant>

namespace lfc {

/// From now on, those signals end the listed child processes, remove the listed paths, and only
/// then end the program. It is for a program's `main`: a library leaves signals alone.
void cleanUpOnSignals();

using Leftover = std::variant<std::filesystem::path, pid_t>;

void listLeftover(const Leftover &leftover);
/// For a path that is gone, or a child that was waited for. After a signal it does not return.
void unlistLeftover(const Leftover &leftover);

/// Runs `work` wholly before any cleaning up, or not at all. It must list and unlist nothing.
void uninterrupted(const std::function<void()> &work);

} // namespace lfc
