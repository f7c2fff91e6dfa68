// Ends a job that has stood still for `timeout`, and says which rank is to blame.
//
// Eight times in a timeout, each rank writes a heartbeat to a file in the output folder. One that
// has made no progress for half of that time reads the others', and again at its end. It is not
// enough to be stalled oneself, as another rank may be at some long job. No clocks need agree.

#pragma once

#include "runtime/support/Ticker.h"

#include <filesystem>
#include <map>
#include <optional>
#include <string>

namespace lfc::runtime {

class Watchdog {
public:
  /// `token` is the job's own. `fail` gets the message, which is empty where another rank gives it,
  /// and must end the process.
  Watchdog(double timeoutSeconds, const std::filesystem::path &output, const std::string &token,
           int rank, int size, std::function<void(const std::string &)> fail);
  ~Watchdog();

private:
  struct Heartbeat {
    uint64_t count = 0, progress = 0, step = 0, isWaiting = 0;
  };
  using Heartbeats = std::map<int, Heartbeat>;

  void patrol();
  void guardPatrol();
  void beat(const Heartbeat &own) const;
  bool isJudge(int number) const;
  Heartbeats readOthers() const;
  /// Empty if there is no fault.
  std::string judge(const Heartbeats &now) const;
  void convict(const std::string &verdict) const;

  double timeoutSeconds;
  std::filesystem::path folder, ownFile, verdictFile;
  int rank, size;
  std::function<void(const std::string &)> fail;

  std::atomic<uint64_t> patrols = 0;
  uint64_t lastProgress = 0, lastSigns = 0;
  int idlePatrols = 0, idleGuards = 0;
  Heartbeats earlier;
  std::optional<Ticker> guard, patroller;
};

} // namespace lfc::runtime
