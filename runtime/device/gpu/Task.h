#pragma once

#include "runtime/device/Extents.h"
#include "runtime/device/Rounds.h"
#include "runtime/device/gpu/base/Gpu.h"

namespace lfc::runtime::gpu {

/// A task's prepared commands, and the graphs that replay them.
///
/// A library's first call may load code, allocate or connect, so it must not be a captured one. At
/// load, `warmUp` and `capture` see to that.
///
/// A library's call takes its sizes from the host, so one that follows an extent is prepared again
/// for each size that comes, as is an attention for each bound on its samples. Its stretch of
/// commands is then enqueued one by one, and captured just after. Nothing runs twice, so that is
/// safe while the arena is in use.
class Task {
public:
  using Prepare = std::function<Enqueue(const schema::Command &, uint32_t position, Rounds &)>;

  Task(const Gpu &gpu, Rounds own, const Extents &extents, Prepare prepareCommand);
  Task(const Task &) = delete;
  Task &operator=(const Task &) = delete;

  /// Runs each library call of a fixed size once, which spoils the arena.
  void warmUp() const;
  void capture();

  void run();
  /// Enqueues the commands one by one, and not as graphs. `after` gets the position of each.
  void runEach(const std::function<void(uint32_t)> &after);

  const schema::Command &command(uint32_t position) const {
    return *rounds.task.commands()->Get(position);
  }

private:
  /// The size of an extent, or the sum of several that follow one count; and the bound on samples.
  using Sizes = std::pair<uint64_t, uint64_t>;

  /// Commands that are one graph, or a command that is in none.
  struct Stretch {
    uint32_t end;
    /// The commands that take sizes from the host: one for each extent.
    std::vector<uint32_t> sized;
    std::map<Sizes, Enqueue> replays;
  };

  struct Variant {
    std::unique_ptr<ShortCommand> command;
    Enqueue enqueue;
  };

  void divide();
  /// Where the graph that begins with a command must end, at `limit` or before.
  uint32_t graphEnd(uint32_t begin, uint32_t limit) const;
  Sizes sizesOf(uint32_t position) const;
  /// At the present sizes.
  const Enqueue &enqueueOf(uint32_t position);
  void capture(uint32_t begin, Stretch &stretch, Sizes sizes);

  const Gpu &gpu;
  Rounds rounds;
  const Extents &extents;
  Prepare prepare;
  std::vector<Enqueue> commands;
  /// Whether it is more than one graph.
  bool isCut = false;
  std::map<std::pair<uint32_t, Sizes>, Variant> variants;
  /// By the position of their first command.
  std::map<uint32_t, Stretch> stretches;
};

} // namespace lfc::runtime::gpu
