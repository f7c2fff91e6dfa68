#include "runtime/device/gpu/Task.h"

#include "runtime/device/gpu/Libraries.h"
#include "runtime/support/Pulse.h"

namespace lfc::runtime::gpu {
namespace {

/// The end of the stretch of commands from `begin` on that can be one graph, which is `begin` if
/// none can. A task that goes by routes needs the host between its stretches. Its other collectives
/// and its copies stay outside them too, as a graph must wait for all that it starts.
uint32_t graphEnd(const Rounds &rounds, uint32_t begin, uint32_t limit) {
  using enum schema::Operation;
  if (rounds.isStatic())
    return limit;
  for (; begin < limit; ++begin) {
    schema::Operation operation = rounds.task.commands()->Get(begin)->operation_type();
    if (operation == Collective || operation == Copy || operation == Wait || operation == Routes ||
        operation == Repeat)
      break;
  }
  return begin;
}

} // namespace

Task::Task(const Gpu &gpu, Rounds own, const Prepare &prepare) : gpu(gpu), rounds(std::move(own)) {
  gpu.explainShortage([&] {
    for (const schema::Command *command : *rounds.task.commands()) {
      commands.push_back(prepare(*command, commands.size(), rounds));
      pulse::advance();
    }
  });
  divide();
}

void Task::divide() {
  uint32_t repeatEnd = 0;
  for (uint32_t next = 0; next < commands.size(); next = stretches.at(next).end) {
    if (const schema::Repeat *repeat = command(next).operation_as_Repeat())
      repeatEnd = next + 1 + repeat->commands();
    uint32_t end = graphEnd(rounds, next, next < repeatEnd ? repeatEnd : commands.size());
    stretches[next] = end == next ? Stretch{next + 1, commands[next]} : Stretch{end, nullptr};
  }
}

void Task::warmUp() const {
  gpu.explainShortage([&] {
    for (uint32_t position = 0; position < commands.size(); ++position)
      if (isLibraryCall(command(position))) {
        commands[position]();
        pulse::advance();
      }
  });
}

void Task::capture() {
  for (auto &[begin, stretch] : stretches)
    if (!stretch.replay)
      gpu.explainShortage([&] { capture(begin, stretch); });
}

void Task::capture(uint32_t begin, Stretch &stretch) {
  stretch.replay = gpu.capture({commands.begin() + begin, commands.begin() + stretch.end});
  pulse::advance();
}

void Task::run() {
  rounds.play([&](uint32_t begin) {
    pulse::Waiting waiting; // a launch blocks when the GPU's queue is full
    Stretch &stretch = stretches.at(begin);
    if (stretch.replay)
      stretch.replay();
    else
      gpu.explainShortage([&] {
        for (uint32_t position = begin; position < stretch.end; ++position)
          commands[position]();
        capture(begin, stretch);
      });
    return stretch.end;
  });
}

void Task::runEach(const std::function<void(uint32_t)> &after) {
  rounds.play([&](uint32_t position) {
    pulse::advance();
    commands[position]();
    after(position);
    return position + 1;
  });
}

} // namespace lfc::runtime::gpu
