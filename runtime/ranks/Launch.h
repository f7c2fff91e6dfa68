#pragma once

#include "runtime/artifact/Artifact_generated.h"
#include "runtime/ranks/Job.h"

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace lfc::runtime {

/// What a process has read from its command line, before it knows of any other.
struct RunRequest {
  const schema::Artifact *artifact = nullptr;
  /// Both must be the same on all ranks.
  uint64_t artifactHash = 0;
  std::string settings;
  std::filesystem::path output;
};

/// Runs `body` as one rank of the job that this process belongs to, and returns the exit status.
/// Where the artifact has several ranks and no launcher started the process, it starts them all on
/// this machine, each with `commandLine`, and waits. Each error is printed once.
int runAsRank(const std::vector<std::string> &commandLine, const std::function<RunRequest()> &read,
              const std::function<int(Job &)> &body);

} // namespace lfc::runtime
