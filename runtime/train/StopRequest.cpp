#include "runtime/train/StopRequest.h"

#include "runtime/support/Interruption.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <ctime>

namespace lfc::runtime {
namespace {

/// What a save is assumed to take on a busy shared file system.
constexpr double saveSeconds = 30;
constexpr double saveBytesPerSecond = 200e6;
/// `timeout` and launchers pass one Ctrl-C on to a process that has had it already.
constexpr int64_t echoMilliseconds = 300;

std::atomic<int> received;
std::atomic<int64_t> firstInterrupt; // in milliseconds; 0 before there is one
std::atomic<int> logDescriptor;

/// A step may take minutes, and a silent program invites the second Ctrl-C that loses it.
void acknowledgeInterrupt() {
  constexpr std::string_view line =
      "\nfinishing the step, then saving; Ctrl-C again stops without saving\n";
  int saved = errno;
  [[maybe_unused]] ssize_t written = write(logDescriptor, line.data(), line.size());
  errno = saved;
}

void onSignal(int number) {
  received = number;
  if (number != SIGINT)
    return;
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  int64_t now = time.tv_sec * 1000 + time.tv_nsec / 1'000'000;
  int64_t first = 0;
  if (firstInterrupt.compare_exchange_strong(first, now)) {
    acknowledgeInterrupt();
  } else if (now - first > echoMilliseconds) {
    std::signal(SIGINT, SIG_DFL);
    std::raise(SIGINT);
  }
}

std::optional<double> secondsLeftInSlurmJob() {
  const char *text = std::getenv("SLURM_JOB_END_TIME");
  int64_t end = text ? std::strtoll(text, nullptr, 10) : 0;
  if (end <= 0)
    return std::nullopt;
  return static_cast<double>(end - std::time(nullptr));
}

} // namespace

const char *describe(StopReason reason) {
  constexpr std::array names = {"nothing", "SIGINT",     "SIGHUP",
                                "SIGTERM", "time_limit", "the Slurm job's end time"};
  return names.at(static_cast<size_t>(reason));
}

StopRequest::StopRequest(Clock::time_point start, std::optional<double> limitSeconds,
                         uint64_t stateBytes, std::FILE *log)
    : start(start), limitSeconds(limitSeconds) {
  if (std::optional<double> left = secondsLeftInSlurmJob()) {
    marginSeconds =
        std::min(saveSeconds + static_cast<double>(stateBytes) / saveBytesPerSecond, *left / 2);
    slurmSeconds = secondsSince(start) + *left - marginSeconds;
  }
  received = 0;
  firstInterrupt = 0;
  logDescriptor = log ? fileno(log) : -1;
  struct sigaction action{};
  action.sa_handler = onSignal;
  action.sa_flags = SA_RESTART;
  for (int number : {SIGINT, SIGTERM})
    sigaction(number, &action, &previousActions[number]);
  if (!ignoresSignal(SIGHUP))
    sigaction(SIGHUP, &action, &previousActions[SIGHUP]);
  // A log whose reader is gone must not end the run unsaved, nor a file size limit unexplained.
  action.sa_handler = SIG_IGN;
  for (int number : {SIGPIPE, SIGXFSZ})
    sigaction(number, &action, &previousActions[number]);
}

StopRequest::~StopRequest() {
  // A scheduler may repeat its signal while the process winds up, which must still end with 75.
  for (const auto &[number, action] : previousActions)
    if (number != SIGTERM || received != SIGTERM)
      sigaction(number, &action, nullptr);
}

bool StopRequest::leavesTimeToSave() const {
  return !slurmSeconds || secondsSince(start) + marginSeconds < *slurmSeconds;
}

StopReason StopRequest::reason(double stepSeconds) const {
  if (received != 0)
    return received == SIGINT   ? StopReason::Interrupt
           : received == SIGHUP ? StopReason::HangUp
                                : StopReason::Terminate;
  double end = secondsSince(start) + stepSeconds;
  if (limitSeconds && end > *limitSeconds)
    return StopReason::TimeLimit;
  if (slurmSeconds && end > *slurmSeconds)
    return StopReason::SlurmEnd;
  return StopReason::None;
}

} // namespace lfc::runtime
