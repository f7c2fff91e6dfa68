#pragma once

#include "runtime/artifact/Artifact_generated.h"
#include "runtime/ranks/Job.h"

#include <exception>
#include <filesystem>
#include <optional>

namespace lfc::runtime {

/// What a process has read from its command line. All of it must be the same on every rank.
struct RunRequest {
  const schema::Artifact *artifact = nullptr;
  uint64_t artifactChecksum = 0;
  /// Each is `KEY=VALUE`.
  std::vector<std::string> settings;
  std::filesystem::path output;
  std::optional<double> timeoutSeconds;
  int64_t restarts = 0;
};

/// The parts of a program that runs as ranks.
struct RankProgram {
  /// Those of this process, which ranks that it starts get too.
  std::vector<std::string> arguments;
  std::function<RunRequest()> read;
  /// Follows `read`, once the ranks have agreed. Returns the exit status.
  std::function<int(Job &)> run;
};

/// Runs the program as this process's rank of its job, and returns the exit status. If the artifact
/// has several ranks and no launcher started the process, it starts them all on this machine, and
/// likewise one rank that is to be restarted.
///
/// A process that is not one of several ranks throws its errors. Among several, `report` prints an
/// error and returns its exit status; it is called on one rank for an error that all have.
int runAsRank(const RankProgram &program,
              const std::function<int(const std::exception_ptr &)> &report);

} // namespace lfc::runtime
