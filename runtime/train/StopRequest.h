#pragma once

#include "runtime/support/Units.h"

#include <csignal>
#include <cstdint>
#include <cstdio>
#include <map>
#include <optional>

namespace lfc::runtime {

enum class StopReason : uint8_t { None, Interrupt, HangUp, Terminate, TimeLimit, SlurmEnd };

/// For people: `SIGINT`, `time_limit`.
const char *describe(StopReason reason);

/// Says when a run must save and stop: on SIGINT, SIGTERM or SIGHUP, at `time_limit`, or shortly
/// before its Slurm job ends. It handles those signals while it lives. The first Ctrl-C is answered
/// in the log, and a second ends the process.
class StopRequest {
public:
  /// `stateBytes` is the size of a checkpoint, which must be written before Slurm ends the job.
  /// `log` may be null.
  StopRequest(Clock::time_point start, std::optional<double> limitSeconds, uint64_t stateBytes,
              std::FILE *log);
  StopRequest(StopRequest &&) = delete;
  ~StopRequest();

  /// Why no further step of this length may start.
  StopReason reason(double stepSeconds) const;
  /// Whether a save that begins now would be over before the one at the Slurm job's end is due.
  bool leavesTimeToSave() const;

private:
  Clock::time_point start;
  // Both count from `start`.
  std::optional<double> limitSeconds;
  std::optional<double> slurmSeconds;
  double marginSeconds = 0;
  std::map<int, struct sigaction> previousActions;
};

} // namespace lfc::runtime
