#include "runtime/device/host/HostDevice.h"

#include "runtime/device/Slots.h"
#include "runtime/device/host/Channels.h"
#include "runtime/device/host/Command.h"
#include "runtime/device/host/Machine.h"
#include "runtime/device/host/Module.h"
#include "runtime/device/host/Sharing.h"
#include "runtime/ranks/Members.h"
#include "runtime/support/Pulse.h"
#include "runtime/support/Units.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <deque>
#include <functional>
#include <map>

namespace lfc::runtime::host {
namespace {

class Launch final : public Command {
public:
  Launch(KernelFunction function, int64_t grid, const schema::Launch &launch,
         const Context &context)
      : function(function), grid(grid), chunks(std::min(grid, context.threads * chunksPerThread)) {
    for (uint64_t offset : *launch.arguments())
      arguments.push_back(context.arena + offset);
  }

  void run(Workers &workers) const override {
    workers.forEach(chunks, [&](int64_t chunk, float *) {
      function(arguments.data(), start(chunk), start(chunk + 1));
    });
  }

private:
  /// Enough that a fast thread can relieve a slow one.
  static constexpr int64_t chunksPerThread = 16;

  int64_t start(int64_t chunk) const {
    return grid / chunks * chunk + std::min(chunk, grid % chunks);
  }

  KernelFunction function;
  int64_t grid, chunks;
  std::vector<void *> arguments;
};

class Launches final : public Command {
public:
  explicit Launches(std::vector<Launch> launches) : launches(std::move(launches)) {}

  void run(Workers &workers) const override {
    for (const Launch &launch : launches)
      launch.run(workers);
  }

private:
  std::vector<Launch> launches;
};

/// A command that the calling thread does alone.
class Call final : public Command {
public:
  explicit Call(std::function<void()> function) : function(std::move(function)) {}

  void run(Workers &) const override { function(); }

private:
  std::function<void()> function;
};

class Copy final : public Command {
public:
  Copy(const std::byte *source, std::byte *target, int64_t bytes)
      : source(source), target(target), bytes(bytes) {}

  void run(Workers &workers) const override {
    workers.forEach(divideUp(bytes, pieceBytes), [&](int64_t piece, float *) {
      int64_t first = piece * pieceBytes;
      std::copy_n(source + first, std::min(pieceBytes, bytes - first), target + first);
    });
  }

private:
  static constexpr int64_t pieceBytes = 256 << 10;

  const std::byte *source;
  std::byte *target;
  int64_t bytes;
};

using Clock = std::chrono::steady_clock;

class HostDevice final : public Device {
public:
  HostDevice(const schema::Artifact &artifact, int rank, const VectorRoutines &routines,
             int threads)
      : program(MeshPoint(artifact, rank).program()), variants(program, preferredChoices(program)),
        extents(artifact), arena(program.arena_bytes()), offloaded(program.host_bytes()),
        machine{arena.data(), routines, threads}, peak(artifact.target()->peak_flops()),
        isMixed(artifact.precision()->string_view() != "f32") {
    for (const schema::Module *module : *artifact.modules())
      modules.emplace_back(std::span(module->code()->data(), module->code()->size()));
    if (!usedChannels(program).empty())
      channels = openChannels(artifact, rank, arena.data());
    for (const schema::Transfer *transfer : *program.transfers()) {
      auto &slots = transfers.emplace_back();
      for (uint64_t offset : slotOffsets(program, *transfer))
        slots.push_back(channels->prepare(*transfer, offset));
    }
    int64_t scratchFloats = 0;
    for (const schema::Task *variant : variants.all()) {
      Task &task = tasks.emplace_back(Rounds(artifact, *variant, rank));
      task.commands = prepare(artifact, task.rounds);
      for (const std::unique_ptr<Command> &command : task.commands)
        scratchFloats = std::max(scratchFloats, command->scratchFloats());
    }
    workers = std::make_unique<Workers>(threads, scratchFloats);
  }

  void connect() {
    if (channels)
      channels->connect();
  }

  void upload(uint64_t offset, std::span<const std::byte> bytes) override {
    std::ranges::copy(bytes, at(offset));
  }

  void download(uint64_t offset, std::span<std::byte> bytes) override {
    // Training waits while a checkpoint is copied, and one core cannot use all of memory's speed.
    Copy(at(offset), bytes.data(), std::ssize(bytes)).run(*workers);
  }

  void setExtents(std::span<const uint32_t> sizes, uint64_t) override { extents.set(sizes); }

  void invoke(const schema::Invocation &invocation) override {
    if (invocation.action() == schema::Action::Run)
      return run(invocation);
    const std::vector<Channels::Exchange> &slots = transfers[invocation.index()];
    Channels::Exchange exchange = slots[invocation.micro_batch() % slots.size()];
    timed(invocation, 0, [&] {
      if (invocation.action() == schema::Action::Start)
        channels->start(exchange);
      else
        channels->wait(exchange);
    });
  }

  uint64_t allocatedBytes() const override {
    return arena.size() + offloaded.size() + workers->scratchBytes();
  }

  double peakFlops() const override {
    if (peak == 0)
      peak = measurePeakFlops(machine.routines, *workers, isMixed);
    return peak;
  }

  std::string name() const override {
    return fmt::format("{} CPU thread{} ({})", machine.threads, machine.threads == 1 ? "" : "s",
                       machine.routines.name);
  }

  std::vector<Timing> measure(const std::function<void()> &work) override {
    timingBegan = Clock::now();
    work();
    timingBegan.reset();
    return std::exchange(timings, {});
  }

  std::shared_ptr<std::byte> allocateHostMemory(uint64_t bytes) override {
    auto memory = std::make_shared<Arena>(bytes);
    for (uint64_t page = 0; page < bytes; page += 4096)
      memory->data()[page] = std::byte();
    return {memory, memory->data()};
  }

  double measureCopyRate() override {
    constexpr int64_t bytes = 256 << 20; // more than caches hold
    Arena memory(2 * bytes);
    std::fill_n(memory.data(), memory.size(), std::byte{1});
    double least = INFINITY;
    for (int trial = 0; trial < 3; ++trial) {
      Clock::time_point start = Clock::now();
      Copy(memory.data(), memory.data() + bytes, bytes).run(*workers);
      least = std::min(least, secondsSince(start));
    }
    return 2 * bytes / least;
  }

private:
  using Commands = std::vector<std::unique_ptr<Command>>;
  struct Task {
    Rounds rounds;
    Commands commands;
  };

  std::byte *at(uint64_t offset) const {
    return offset < schema::hostBase ? arena.data() + offset
                                     : offloaded.data() + (offset - schema::hostBase);
  }

  void timed(const schema::Invocation &invocation, uint32_t command, const auto &work) {
    if (!timingBegan)
      return work();
    double start = secondsSince(*timingBegan);
    work();
    timings.push_back({invocation, command, start, secondsSince(*timingBegan) - start});
  }

  void run(const schema::Invocation &invocation) {
    Task &task = tasks[variants.indexFor(invocation)];
    task.rounds.play([&](uint32_t index) {
      const schema::Command &command = *task.rounds.task.commands()->Get(index);
      if (isEmpty(command))
        return index + 1;
      timed(invocation, index, [&] { task.commands[index]->run(*workers); });
      pulse::advance();
      if (timingBegan) {
        timings.back().share = extents.shareOf(command).fraction();
        timings.back().isReplaced = command.operation_as_Launches() != nullptr;
      }
      if (watcher)
        (*watcher)(invocation, index, *ShortCommand(command, extents.shareOf(command)));
      if (channels)
        channels->progress();
      return index + 1;
    });
  }

  Commands prepare(const schema::Artifact &artifact, Rounds &rounds) {
    Commands commands;
    auto call = [&](auto function) { commands.push_back(std::make_unique<Call>(function)); };
    auto integersAt = [&](const schema::Range &range) {
      return std::span(reinterpret_cast<int32_t *>(arena.data() + range.offset()),
                       range.bytes() / sizeof(int32_t));
    };
    std::map<size_t, Channels::Exchange> started;
    for (const schema::Command *command : *rounds.task.commands()) {
      if (const schema::Collective *collective = command->operation_as_Collective()) {
        Channels::Exchange exchange = started[commands.size()] =
            channels->prepare(*collective, rounds);
        call([this, exchange] { channels->start(exchange); });
      } else if (const schema::Wait *wait = command->operation_as_Wait()) {
        // A copy is done at once.
        if (started.contains(wait->command()))
          call([this, exchange = started.at(wait->command())] { channels->wait(exchange); });
        else
          call([] {});
      } else if (const schema::Routes *routes = command->operation_as_Routes()) {
        call([&routing = rounds.routing(commands.size()),
              offsets = integersAt(*routes->offsets())] { routing.read(offsets); });
      } else if (const schema::Repeat *repeat = command->operation_as_Repeat()) {
        call([&rounds, round = integersAt(*repeat->round())] {
          round.front() = static_cast<int32_t>(rounds.current());
        });
      } else {
        commands.push_back(prepare(artifact, *command));
      }
    }
    return commands;
  }

  std::unique_ptr<Command> prepare(const schema::Artifact &artifact,
                                   const schema::Command &command) const {
    Context context = machine;
    context.share = extents.shareOf(command);
    if (const schema::Copy *copy = command.operation_as_Copy())
      return std::make_unique<Copy>(at(copy->source()->offset()), at(copy->target()->offset()),
                                    copy->source()->bytes());
    auto prepareLaunch = [&](const schema::Launch &launch) {
      const schema::Kernel &kernel = *artifact.kernels()->Get(launch.kernel());
      return Launch(modules[kernel.module_()].kernel(kernel.name()->c_str()), kernel.grid(), launch,
                    context);
    };
    if (const schema::Launch *launch = command.operation_as_Launch())
      return std::make_unique<Launch>(prepareLaunch(*launch));
    if (!command.operation_as_Launches())
      return prepareLibraryCall(command, context);
    std::vector<Launch> launches;
    for (const schema::Launch *launch : *command.operation_as_Launches()->launches())
      launches.push_back(prepareLaunch(*launch));
    return std::make_unique<Launches>(std::move(launches));
  }

  const schema::Program &program;
  TaskVariants variants;
  Extents extents;
  Arena arena, offloaded;
  Context machine;
  mutable double peak;
  bool isMixed;
  std::deque<Module> modules;
  /// Null for a program that does not communicate.
  std::unique_ptr<Channels> channels;
  /// For each variant.
  std::deque<Task> tasks;
  /// For each transfer and slot.
  std::vector<std::vector<Channels::Exchange>> transfers;
  std::unique_ptr<Workers> workers;
  /// Set while it measures.
  std::optional<Clock::time_point> timingBegan;
  std::vector<Timing> timings;
};

} // namespace

std::unique_ptr<Device> openHostDevice(const schema::Artifact &artifact, Job &job) {
  Neighbours neighbours = Neighbours::find(artifact, job);
  std::unique_ptr<HostDevice> device;
  together(job, [&] {
    checkProcessor(*artifact.target());
    neighbours.checkMemory();
    device =
        std::make_unique<HostDevice>(artifact, job.rank(), *supportedRoutines().front(),
                                     threadCount(neighbours.onSameProcessors, neighbours.count));
  });
  device->connect();
  return device;
}

std::unique_ptr<Device> openHostDevice(const schema::Artifact &artifact,
                                       const VectorRoutines &routines, int threads) {
  checkProcessor(*artifact.target());
  return std::make_unique<HostDevice>(artifact, 0, routines, threads);
}

} // namespace lfc::runtime::host
