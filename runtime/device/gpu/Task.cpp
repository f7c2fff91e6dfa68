#include "runtime/device/gpu/Task.h"

#include "runtime/device/gpu/Libraries.h"
#include "runtime/support/Pulse.h"

#include <set>

namespace lfc::runtime::gpu {
namespace {

bool hasSpans(const schema::Command &command) {
  const schema::AttentionGrad *grad = command.operation_as_AttentionGrad();
  const schema::Attention *attention = grad ? grad->forward() : command.operation_as_Attention();
  return attention && attention->spans();
}

bool isSized(const schema::Command &command) {
  return isLibraryCall(command) && (command.extent() >= 0 || hasSpans(command));
}

} // namespace

Task::Task(const Gpu &gpu, Rounds own, const Extents &extents, Prepare prepareCommand)
    : gpu(gpu), rounds(std::move(own)), extents(extents), prepare(std::move(prepareCommand)) {
  gpu.explainShortage([&] {
    for (const schema::Command *command : *rounds.task.commands()) {
      commands.push_back(prepare(*command, commands.size(), rounds));
      isCut |= isSized(*command) || command->operation_as_Collective();
      pulse::advance();
    }
  });
  isCut |= !rounds.isStatic();
  divide();
}

// Collectives stay outside the graphs: driver 580 crashes on one in which NCCL keeps its launch
// order. A graph must wait for all that it starts, so in a task that is cut copies stay out too.
//
// The tokens and the targets have stretches of their own, or each pair of sizes would need a graph.
uint32_t Task::graphEnd(uint32_t begin, uint32_t limit) const {
  using enum schema::Operation;
  if (!isCut)
    return limit;
  for (const schema::Command *first = nullptr; begin < limit; ++begin) {
    const schema::Command &own = command(begin);
    if (schema::Operation kind = own.operation_type();
        kind == Collective || kind == Copy || kind == Wait || kind == Routes || kind == Repeat)
      break;
    if (!isLibraryCall(own) || own.extent() < 0)
      continue;
    if (first && !extents.followOneCount(*first, own))
      break;
    first = &own;
  }
  return begin;
}

void Task::divide() {
  uint32_t repeatEnd = 0;
  for (uint32_t next = 0; next < commands.size(); next = stretches.at(next).end) {
    if (const schema::Repeat *repeat = command(next).operation_as_Repeat())
      repeatEnd = next + 1 + repeat->commands();
    uint32_t end = graphEnd(next, next < repeatEnd ? repeatEnd : commands.size());
    Stretch &stretch = stretches[next] = {std::max(end, next + 1)};
    if (end == next)
      stretch.replays[{}] = commands[next];
    std::set<std::pair<int32_t, bool>> seen;
    for (uint32_t position = next; position < end; ++position)
      if (const schema::Command &own = command(position);
          isSized(own) && seen.emplace(own.extent(), hasSpans(own)).second)
        stretch.sized.push_back(position);
  }
}

Task::Sizes Task::sizesOf(uint32_t position) const {
  Share share = extents.shareOf(command(position));
  return {share.of(share.size), hasSpans(command(position)) ? extents.segments() : 0};
}

const Enqueue &Task::enqueueOf(uint32_t position) {
  const schema::Command &whole = command(position);
  Share share = extents.shareOf(whole);
  Sizes sizes = sizesOf(position);
  if (!isSized(whole) || sizes == Sizes(share.size, 0))
    return commands[position];
  Variant &variant = variants[{position, sizes}];
  if (!variant.enqueue && sizes.first == 0) {
    variant.enqueue = [] {};
  } else if (!variant.enqueue) {
    variant.command = std::make_unique<ShortCommand>(whole, share, sizes.second);
    variant.enqueue = prepare(**variant.command, position, rounds);
  }
  return variant.enqueue;
}

void Task::warmUp() const {
  gpu.explainShortage([&] {
    for (uint32_t position = 0; position < commands.size(); ++position)
      if (isLibraryCall(command(position)) && !isSized(command(position))) {
        commands[position]();
        pulse::advance();
      }
  });
}

void Task::capture() {
  for (auto &[begin, stretch] : stretches)
    if (stretch.sized.empty() && stretch.replays.empty())
      gpu.explainShortage([&] { capture(begin, stretch, {}); });
}

void Task::capture(uint32_t begin, Stretch &stretch, Sizes sizes) {
  std::vector<Enqueue> own;
  for (uint32_t position = begin; position < stretch.end; ++position)
    own.push_back(enqueueOf(position));
  stretch.replays[sizes] = gpu.capture(std::move(own));
  pulse::advance();
}

void Task::run() {
  rounds.play([&](uint32_t begin) {
    pulse::Waiting waiting; // a launch blocks when the GPU's queue is full
    Stretch &stretch = stretches.at(begin);
    Sizes sizes;
    for (uint32_t position : stretch.sized) {
      auto [size, segments] = sizesOf(position);
      sizes = {sizes.first + size, std::max(sizes.second, segments)};
    }
    if (auto found = stretch.replays.find(sizes); found != stretch.replays.end())
      found->second();
    else
      gpu.explainShortage([&] {
        for (uint32_t position = begin; position < stretch.end; ++position)
          enqueueOf(position)();
        capture(begin, stretch, sizes);
      });
    return stretch.end;
  });
}

void Task::runEach(const std::function<void(uint32_t)> &after) {
  rounds.play([&](uint32_t position) {
    pulse::advance();
    enqueueOf(position)();
    after(position);
    return position + 1;
  });
}

} // namespace lfc::runtime::gpu
