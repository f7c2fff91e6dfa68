// Signs that this process is getting on with its work, for the watchdog. Each costs an addition.

#pragma once

#include <atomic>
#include <cstdint>

namespace lfc::pulse {

/// Counts commands, messages and pieces of files that are done.
inline std::atomic<uint64_t> progress;
inline std::atomic<uint64_t> step;
inline std::atomic<int> waiters;

inline void advance() { progress.fetch_add(1, std::memory_order_relaxed); }

/// Lives while a thread waits for other ranks, or for a device that may be waiting for them.
struct Waiting {
  Waiting() { ++waiters; }
  Waiting(Waiting &&) = delete;
  ~Waiting() {
    --waiters;
    advance();
  }
};

} // namespace lfc::pulse
