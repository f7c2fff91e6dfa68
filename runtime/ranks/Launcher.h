#pragma once

#include <optional>
#include <string>
#include <vector>

namespace lfc::runtime {

/// What started this process as one rank of a job, as the environment tells.
struct Launcher {
  enum class Kind { Supervisor, Torchrun, OpenMpi, Srun, OtherMpi };

  Kind kind;
  const char *name;
  /// Its options that set the number of ranks.
  const char *countOptions;
  int rank = 0, size = 1;
  /// On this host. Where the launcher does not say how many there are, the fewest possible.
  int localRank = 0, localSize = 1;
  /// The same on all ranks, and unlike that of any other job that is running.
  std::string jobKey;
};

/// Nothing for a process that must start its own ranks. That includes a Slurm step of one task,
/// such as an interactive shell.
std::optional<Launcher> detectLauncher();

/// A variable that holds a whole number, or nothing if it is unset. Throws InputError.
std::optional<int> wholeVariable(const char *name);

/// Those by which a child of this process would take itself for one of the job's ranks.
std::vector<std::string> launcherVariables();

/// How a supervisor tells a rank where to find it, and, unless mpirun does, which rank it is.
inline constexpr const char *supervisorVariable = "LFC_SUPERVISOR";
inline constexpr const char *rankVariable = "LFC_RANK";
inline constexpr const char *rankCountVariable = "LFC_RANK_COUNT";

} // namespace lfc::runtime
