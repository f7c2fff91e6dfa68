#include "runtime/ranks/Launcher.h"

#include "runtime/support/Error.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <vector>

namespace lfc::runtime {
namespace {

struct Convention {
  Launcher launcher;
  const char *rank, *size, *localRank, *localSize;
  std::vector<const char *> jobKey;
};

/// One that another may start comes before it: `srun torchrun` leaves the variables of both.
std::vector<Convention> conventions() {
  using enum Launcher::Kind;
  // clang-format off
  return {
      {{Supervisor, "lfc-run", ""},
       rankVariable, rankCountVariable, rankVariable, rankCountVariable, {supervisorVariable}},
      // Each node's agent counts restarts by itself, so that count cannot be part of the key.
      {{Torchrun, "torchrun", "--nnodes and --nproc-per-node"},
       "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE",
       {"TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"}},
      {{OpenMpi, "mpirun", "-n"},
       "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
       "OMPI_COMM_WORLD_LOCAL_SIZE", {}},
      {{OtherMpi, "mpiexec", "-n"}, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", nullptr, {}},
      {{Srun, "srun", "--nodes and --ntasks-per-node"},
       "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", nullptr,
       {"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"}}};
  // clang-format on
}

} // namespace

std::optional<int> wholeVariable(const char *name) {
  const char *setting = std::getenv(name);
  if (!setting)
    return std::nullopt;
  std::string_view text = setting;
  int value = -1;
  if (std::from_chars(text.begin(), text.end(), value).ptr != text.end() || value < 0)
    throw InputError("{} is '{}', but must be a whole number; correct or unset it", name, text);
  return value;
}

std::vector<std::string> launcherVariables() {
  std::vector<std::string> names = {supervisorVariable};
  for (const Convention &each : conventions())
    names.insert(names.end(), {each.rank, each.size, each.localRank});
  return names;
}

std::optional<Launcher> detectLauncher() {
  for (const Convention &names : conventions()) {
    if (!std::getenv(names.rank) || !std::getenv(names.size) || !std::getenv(names.localRank))
      continue;
    Launcher launcher = names.launcher;
    launcher.rank = *wholeVariable(names.rank);
    launcher.size = *wholeVariable(names.size);
    if (launcher.rank >= launcher.size)
      throw InputError("{} is {}, but must be below {}, which is {}; correct or unset them",
                       names.rank, launcher.rank, names.size, launcher.size);
    if (launcher.kind == Launcher::Kind::Srun && launcher.size == 1)
      break;
    launcher.localRank = *wholeVariable(names.localRank);
    launcher.localSize = std::max(launcher.localRank + 1,
                                  names.localSize ? wholeVariable(names.localSize).value_or(0) : 0);
    for (const char *name : names.jobKey)
      if (const char *value = std::getenv(name))
        launcher.jobKey.append(value).append(" ");
    return launcher;
  }
  return std::nullopt;
}

} // namespace lfc::runtime
