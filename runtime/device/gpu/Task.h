#pragma once

#include "runtime/device/Rounds.h"
#include "runtime/device/gpu/Gpu.h"

namespace lfc::runtime::gpu {

/// A task's prepared commands, and the graphs that replay them.
///
/// A library's first call may load code, allocate or connect, so it must not be a captured one. At
/// load, `warmUp` and `capture` see to that. Without them, each stretch of commands is enqueued one
/// by one when it is first reached, and captured just after. Nothing then runs twice, so a task can
/// be made while the arena is in use.
class Task {
public:
  using Prepare = std::function<Enqueue(const schema::Command &, uint32_t position, Rounds &)>;

  Task(const Gpu &gpu, Rounds own, const Prepare &prepare);
  Task(const Task &) = delete;
  Task &operator=(const Task &) = delete;

  /// Runs each library call once, which spoils the arena.
  void warmUp() const;
  void capture();

  void run();
  /// Enqueues the commands one by one, and not as graphs. `after` gets the position of each.
  void runEach(const std::function<void(uint32_t)> &after);

  const schema::Command &command(uint32_t position) const {
    return *rounds.task.commands()->Get(position);
  }

private:
  /// Commands that are one graph, or a command that is in none.
  struct Stretch {
    uint32_t end;
    /// Null until it is captured.
    Enqueue replay;
  };

  void divide();
  void capture(uint32_t begin, Stretch &stretch);

  const Gpu &gpu;
  Rounds rounds;
  std::vector<Enqueue> commands;
  /// By the position of their first command.
  std::map<uint32_t, Stretch> stretches;
};

} // namespace lfc::runtime::gpu
