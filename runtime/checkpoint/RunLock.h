// Keeps a second run out of an output folder.
//
// On one machine the kernel's lock does that, and goes with a killed process. A network file system
// may have no locks, keep them to each host, or keep a dead host's for ever. So the holder also
// rewrites a note in the file each second, and a note that stands still is a dead run's.

#pragma once

#include "runtime/support/File.h"
#include "runtime/support/Log.h"
#include "runtime/support/Ticker.h"

#include <atomic>
#include <optional>

namespace lfc::runtime {

class RunLock {
public:
  /// Writes nothing. Throws InputError if another run lives in the folder.
  RunLock(const std::filesystem::path &folder, Log &log);
  ~RunLock();

  /// Another run may take the folder while this one is suspended. A library, whose process is not
  /// its own to end, calls `checkHeld` before each change instead.
  enum class WhenLost { EndProcess, FailChecks };

  bool isClaimed() const { return ticker.has_value(); }
  /// The folder must exist. Throws InputError.
  void claim(WhenLost whenLost);
  /// Whether another run has taken the folder, or its path no longer leads to it. For any thread.
  bool isLost();
  /// Throws RunError if so.
  void checkHeld();

private:
  struct Note {
    /// Differs between machines, and between one's starts.
    std::array<char, 36> kernel = {};
    std::array<char, 16> run = {};
    std::array<char, 12> beat = {};

    bool operator==(const Note &) const = default;
  };

  Note read() const;
  /// False if another process has the lock.
  bool tryLock();
  void awaitVacancy(Log &log);
  bool write();
  void unlock();
  bool isDisplaced() const;
  std::string describeLoss() const;
  void renew(WhenLost whenLost);
  [[noreturn]] void refuse() const;

  std::filesystem::path folderName, path;
  Descriptor file;
  /// The folder that was claimed.
  Descriptor home;
  bool isLocked = false;
  /// Whether the kernel's lock is a dead host's.
  bool isOrphaned = false;
  std::atomic<bool> wasLost = false;
  /// As the run before left it.
  Note found, own;
  uint64_t beats = 0;
  std::optional<Ticker> ticker;
};

} // namespace lfc::runtime
