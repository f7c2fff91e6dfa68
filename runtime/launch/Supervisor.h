#pragma once

#include <optional>
#include <string>
#include <vector>

namespace lfc::runtime {

enum class StartedBy { Mpirun, Supervisor };

struct Ending {
  int status = 0;
  /// Whether a rank died, hung or failed alone, so that another try might go better.
  bool isAccident = false;
  /// An error that no rank has reported.
  std::string message;
};

/// Runs this program as `count` ranks on this machine, and stands in for them as if they were one
/// process: they get its signals and write to its streams, it returns their exit status or dies of
/// their signal, and they do not outlive it. It ends them if one is frozen for the timeout and they
/// have not done so themselves, as they cannot before they meet, nor a rank that is alone.
Ending superviseRanks(int count, StartedBy starter, const std::vector<std::string> &arguments,
                      std::optional<double> timeoutSeconds);

} // namespace lfc::runtime
