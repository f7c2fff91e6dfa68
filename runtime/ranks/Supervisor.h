#pragma once

#include <string>
#include <vector>

namespace lfc::runtime {

enum class StartedBy { Mpirun, Supervisor };

/// Runs this program as `count` ranks on this machine, and stands in for them as if they were one
/// process: they get its signals and write to its streams, it returns their exit status or dies of
/// their signal, and they do not outlive it.
int superviseRanks(int count, StartedBy starter, const std::vector<std::string> &arguments);

} // namespace lfc::runtime
