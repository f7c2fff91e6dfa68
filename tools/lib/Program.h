// What lfc and lfc-run share as programs.

#pragma once

#include "runtime/recipe/Value.h"
#include "runtime/support/Subprocess.h"
#include "runtime/support/Units.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

namespace lfc {

inline constexpr int exitDone = 0;
inline constexpr int exitFailed = 1;
inline constexpr int exitBadInput = 2;
inline constexpr int exitUnfinished = 75;

/// The names that `lfc train --stage` writes in a folder, and that lfc-run looks for there.
inline constexpr const char *stagedArtifactName = "train.lfc";
inline constexpr const char *stagedRunFileName = "run.yaml";

/// The file itself, or the one in a staged folder.
inline fs::path artifactAt(const fs::path &given) {
  std::error_code ignored;
  return fs::is_directory(given, ignored) ? given / stagedArtifactName : given;
}

/// The one beside this program.
inline fs::path lfcRunProgram() { return thisProgram().parent_path() / "lfc-run"; }

/// `KEY=PATH`, as an argument for either.
inline std::string pathSetting(std::string_view key, const fs::path &path) {
  return fmt::format("{}={}", key, recipe::toYaml(recipe::literalPath(path.string())));
}

/// `lfc train` becomes lfc-run, and tells it when it began, in ticks of the monotonic clock.
inline constexpr const char *startVariable = "LFC_STARTED_AT";

inline void recordStart() {
  auto ticks = Clock::now().time_since_epoch().count();
  setenv(startVariable, std::to_string(ticks).c_str(), /*overwrite=*/1);
}

/// What `recordStart` recorded, or else the present.
inline Clock::time_point recordedStart() {
  const char *text = std::getenv(startVariable);
  Clock::time_point start(Clock::duration(text ? std::strtoll(text, nullptr, 10) : 0));
  return start > Clock::time_point() && start < Clock::now() ? start : Clock::now();
}

/// A daemon may start a program with these closed. The next files that it opened would take their
/// numbers, and get its messages. Results that go nowhere must still be an error.
inline void occupyStandardStreams() {
  for (int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO})
    if (fcntl(stream, F_GETFD) < 0)
      open("/dev/null", stream == STDERR_FILENO ? O_WRONLY : O_RDONLY);
}

/// Returns the status that `body` returns, or prints what it throws and returns the status for
/// that.
template <typename Body>
int runProgram(const char *name, const Body &body) noexcept {
  auto report = [&](const char *message, int status) {
    std::fprintf(stderr, "%s: error: %s\n", name, message);
    return status;
  };
  occupyStandardStreams();
  try {
    int status = body();
    bool lostOutput = std::fflush(stdout) != 0 || std::ferror(stdout) != 0;
    return lostOutput ? report("cannot write to standard output", exitFailed) : status;
  } catch (const InputError &error) {
    return report(error.what(), exitBadInput);
  } catch (const std::bad_alloc &) {
    return report("out of memory", exitFailed);
  } catch (const std::exception &error) {
    return report(error.what(), exitFailed);
  } catch (...) {
    return report("a library failed without saying why", exitFailed);
  }
}

} // namespace lfc
