#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace lfc::runtime::host {

/// The threads that do all of a host device's arithmetic. The caller is thread 0.
///
/// Each thread starts on its own run of consecutive items, then steals from the ends of the others.
/// A loop ends when its items are done, not when every thread has shown up, so a thread that the
/// system has not scheduled delays nobody.
class ThreadPool {
public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(shares.size()); }

  /// Calls `body(item, thread)` for each item of [0, count), with subnormal numbers flushed to
  /// zero: they would slow it many times over. `count` is below 2^32. Allocates nothing.
  template <typename Body>
  void forEach(int64_t count, const Body &body) {
    run(count, &body, [](const void *closure, int64_t item, int thread) {
      (*static_cast<const Body *>(closure))(item, thread);
    });
  }

private:
  using Function = void (*)(const void *closure, int64_t item, int thread);

  /// Lets threads wait for a change of atomic state: they poll for a moment, then sleep.
  class Signal {
  public:
    template <typename Condition>
    void await(const Condition &condition);
    void notify();

  private:
    std::mutex mutex;
    std::condition_variable changed;
    std::atomic<int> sleepers = 0;
  };

  /// The items that are left of one thread's run: the first in the low half, the end in the high.
  struct alignas(128) Share {
    std::atomic<uint64_t> items = 0;
  };

  void run(int64_t count, const void *body, Function call);
  void serve(int thread);
  void drain(int thread);
  void stop();

  // Read only by a thread that holds an item, so never while they change.
  const void *closure = nullptr;
  Function function = nullptr;

  std::vector<Share> shares;
  std::atomic<int64_t> unfinished = 0;
  std::atomic<uint64_t> loops = 0;
  std::atomic<bool> stopping = false;
  Signal started, finished;
  std::vector<std::thread> workers;
};

} // namespace lfc::runtime::host
