#include "runtime/device/gpu/GpuDevice.h"

#include "runtime/device/Slots.h"
#include "runtime/device/cuda/Cudnn.h"
#include "runtime/device/cuda/Cutlass.h"
#include "runtime/device/gpu/Channels.h"
#include "runtime/device/gpu/Copies.h"
#include "runtime/device/gpu/Products.h"
#include "runtime/device/gpu/Stopwatch.h"
#include "runtime/device/host/Sharing.h"
#include "runtime/support/Error.h"
#include "runtime/support/Pulse.h"

#include <algorithm>
#include <deque>
#include <exception>
#include <limits>
#include <map>
#include <utility>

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

class GpuDevice final : public Device {
public:
  /// Planning may allocate and synchronise, so all of it comes before any capture.
  GpuDevice(const schema::Artifact &artifact, Job &job, Card card)
      : artifact(artifact), program(MeshPoint(artifact, job.rank()).program()), variants(program),
        gpu(std::move(card), program.arena_bytes(), program.host_bytes()), tuner(gpu), copies(gpu),
        channels(artifact, job, gpu) {
    for (const schema::Module *module : *artifact.modules())
      modules.push_back(load(*module));
    for (const schema::Task *variant : variants.all()) {
      Task &task = tasks.emplace_back(Rounds(artifact, *variant, job.rank()));
      for (const schema::Command *command : *variant->commands())
        task.commands.push_back(prepare(*command, task.commands.size(), task.rounds));
    }
  }

  ~GpuDevice() override {
    // After an error, the stream may be waiting for a rank that will never answer.
    if (std::uncaught_exceptions() == 0 || rankCount(artifact) == 1)
      driver.finishStream(gpu.stream());
  }

  /// All ranks call it together. A timing could choose otherwise in the next run, so a
  /// deterministic artifact keeps the libraries' own choices.
  void settle(Job &job) {
    if (!artifact.deterministic())
      tuner.settle(job, static_cast<int>(artifact.programs()->size()));
    channels.connect();
  }

  void capture() {
    for (Task &task : tasks)
      capture(task);
  }

  void bindThread() noexcept override { gpu.bindThread(); }
  void upload(uint64_t offset, std::span<const std::byte> bytes) override {
    gpu.upload(offset, bytes);
  }
  void download(uint64_t offset, std::span<std::byte> bytes) override {
    gpu.download(offset, bytes);
  }
  void readOutputs(std::span<const uint64_t> offsets, std::span<float> values,
                   const std::function<void()> &meanwhile) override {
    std::span pinned(static_cast<float *>(outputs.get()), offsets.size());
    for (size_t index = 0; index < offsets.size(); ++index)
      gpu.startDownload(offsets[index], std::as_writable_bytes(pinned.subspan(index, 1)));
    gpu.record(outputsRead.get(), gpu.stream());
    meanwhile();
    gpu.await(outputsRead.get());
    std::ranges::copy(pinned, values.begin());
  }
  void setExtents(std::span<const uint32_t>, uint64_t) override {}
  void invoke(const schema::Invocation &invocation) override {
    if (measurement)
      measurement->watch.mark();
    if (invocation.action() == schema::Action::Run)
      return run(invocation);
    if (invocation.action() == schema::Action::Start)
      channels.startTransfer(invocation.index(), invocation.micro_batch());
    else
      channels.waitForTransfer(invocation.index(), invocation.micro_batch());
    if (measurement)
      measurement->end(invocation, 0);
  }

  std::vector<Timing> measure(const std::function<void()> &work) override {
    measurement.emplace(Stopwatch(gpu));
    work();
    for (size_t index = 0; index < measurement->timings.size(); ++index) {
      size_t end = measurement->ends[index];
      measurement->timings[index].start = measurement->watch.seconds(0, end - 1);
      measurement->timings[index].seconds = measurement->watch.seconds(end - 1, end);
    }
    std::vector<Timing> timings = std::move(measurement->timings);
    measurement.reset();
    return timings;
  }

  void watch(const std::function<void()> &work, const Look &look) override {
    watcher = &look;
    work();
    watcher = nullptr;
  }

  std::shared_ptr<std::byte> allocateHostMemory(uint64_t bytes) override {
    auto memory = std::make_shared<Owned<void *>>(gpu.makePinned(bytes));
    return {memory, static_cast<std::byte *>(memory->get())};
  }

  double measureCopyRate() override try {
    constexpr uint64_t bytes = 256 << 20; // more than caches hold, and less than a card keeps spare
    Gpu own(gpu.card, 2 * bytes);
    return 2 * bytes / secondsFor(own, [&] { own.copy(0, bytes, bytes, own.stream()); });
  } catch (const InputError &) {
    return 0;
  }

  uint64_t allocatedBytes() const override { return program.arena_bytes(); }
  double peakFlops() const override { return artifact.target()->peak_flops(); }
  std::string name() const override { return gpu.card.name; }

private:
  /// A graph, or a command that is in none.
  struct Step {
    Enqueue enqueue;
    uint32_t end;
  };
  struct Task {
    Rounds rounds;
    std::vector<Enqueue> commands;
    /// By the position of their first command.
    std::map<uint32_t, Step> steps;
  };

  struct Measurement {
    Stopwatch watch;
    std::vector<Timing> timings;
    /// The mark at which each ended. It began at the one before.
    std::vector<size_t> ends;

    void end(const schema::Invocation &invocation, uint32_t command) {
      timings.push_back({invocation, command});
      ends.push_back(watch.mark());
    }
  };

  void capture(Task &task) const {
    const std::vector<Enqueue> &commands = task.commands;
    uint32_t repeatEnd = 0;
    for (uint32_t next = 0; next < commands.size(); next = task.steps.at(next).end) {
      if (const auto *repeat = task.rounds.task.commands()->Get(next)->operation_as_Repeat())
        repeatEnd = next + 1 + repeat->commands();
      uint32_t end = graphEnd(task.rounds, next, next < repeatEnd ? repeatEnd : commands.size());
      if (end == next) {
        task.steps[next] = {commands[next], next + 1};
        continue;
      }
      task.steps[next] = {gpu.capture({commands.begin() + next, commands.begin() + end}), end};
    }
  }

  /// To be timed or watched, commands are enqueued one by one, and not as graphs.
  void run(const schema::Invocation &invocation) {
    Task &task = tasks[variants.indexFor(invocation)];
    task.rounds.play([&](uint32_t position) {
      pulse::advance();
      if (measurement || watcher) {
        task.commands[position]();
        if (measurement)
          measurement->end(invocation, position);
        else
          (*watcher)(invocation, position, *task.rounds.task.commands()->Get(position));
        return position + 1;
      }
      const Step &step = task.steps.at(position);
      step.enqueue();
      return step.end;
    });
  }

  Owned<Module> load(const schema::Module &module) const {
    // The driver reads the ELF headers in place, and the artifact does not align them.
    std::vector<uint8_t> image(module.code()->begin(), module.code()->end());
    Module loaded = nullptr;
    if (Status result = driver.loadModule(&loaded, image.data()))
      throw InputError("the driver cannot load the artifact's kernels: {}; update it to match the "
                       "SDK that compiled them, or compile them again on this machine",
                       driver.describe(result));
    return {loaded, driver.unloadModule};
  }

  /// A library is opened only if a command needs it.
  Enqueue prepare(const schema::Command &command, uint32_t position, Rounds &rounds) {
    pulse::advance();
    if (const schema::Routes *routes = command.operation_as_Routes())
      return prepareRoutes(*routes->offsets(), rounds.routing(position));
    if (const schema::Repeat *repeat = command.operation_as_Repeat())
      return [this, repeat, &rounds] {
        uint32_t round = rounds.current();
        gpu.upload(repeat->round()->offset(), std::as_bytes(std::span(&round, 1)));
      };
    if (const schema::Collective *collective = command.operation_as_Collective())
      return channels.prepareStart(*collective, position, rounds);
    if (const schema::Wait *wait = command.operation_as_Wait())
      return rounds.task.commands()->Get(wait->command())->operation_as_Copy()
                 ? copies.prepareWait(wait->command())
                 : channels.prepareWait(wait->command());
    if (const schema::Copy *copy = command.operation_as_Copy())
      return copies.prepareStart(*copy, position);
    if (const schema::Launch *launch = command.operation_as_Launch())
      return prepareLaunch(*launch);
    if (const schema::Gemm *gemm = command.operation_as_Gemm()) {
      if (!products)
        products = gpu.card.binding().lists("products.library", "blas") ? openBlas(gpu)
                                                                        : openCublasLt(gpu, tuner);
      return products->prepare(*gemm);
    }
    if (const schema::GroupedGemm *gemm = command.operation_as_GroupedGemm()) {
      if (!cutlass)
        cutlass = openCutlass(gpu);
      return cutlass->prepare(*gemm);
    }
    if (!cudnn)
      cudnn = openCudnn(gpu, tuner, artifact.deterministic());
    if (const schema::Attention *attention = command.operation_as_Attention())
      return cudnn->prepare(*attention);
    return cudnn->prepare(*command.operation_as_AttentionGrad());
  }

  Enqueue prepareRoutes(const schema::Range &range, Routing &routing) {
    Owned<void *> &pinned = pinnedOffsets[range.bytes()];
    if (!pinned)
      pinned = gpu.makePinned(range.bytes());
    std::span offsets(static_cast<int32_t *>(pinned.get()), range.bytes() / sizeof(int32_t));
    return [this, &range, &routing, offsets] {
      gpu.download(range.offset(), std::as_writable_bytes(offsets));
      routing.read(offsets);
    };
  }

  Enqueue prepareLaunch(const schema::Launch &launch) const {
    const schema::Kernel &kernel = *artifact.kernels()->Get(launch.kernel());
    const char *name = kernel.name()->c_str();
    Function function = nullptr;
    if (Status result = driver.findKernel(&function, modules[kernel.module_()].get(), name))
      throw InputError("cannot find the artifact's kernel '{}': {}; compile it again", name,
                       driver.describe(result));
    if (constexpr uint64_t most = std::numeric_limits<int32_t>::max(); kernel.grid() > most)
      throw InputError(
          "the kernel '{}' has {} blocks, and a driver allows {}; lower micro_batch_size", name,
          kernel.grid(), most);
    return [this, &launch, &kernel, function] {
      std::vector<void *> addresses;
      for (uint64_t offset : *launch.arguments())
        addresses.push_back(gpu.at(offset));
      driver.check(
          driver.launchWith(addresses, function, kernel.grid(), kernel.block(), gpu.stream()),
          "launch " + kernel.name()->str());
    };
  }

  const schema::Artifact &artifact;
  const schema::Program &program;
  TaskVariants variants;
  Gpu gpu;
  const Driver &driver = gpu.driver;
  Owned<void *> outputs = gpu.makePinned((artifact.outputs()->size() + 1) * sizeof(float));
  Owned<Event> outputsRead = gpu.makeEvent();
  Tuner tuner;
  Copies copies;
  std::optional<Measurement> measurement;
  const Look *watcher = nullptr;
  std::vector<Owned<Module>> modules;
  std::unique_ptr<Products> products;
  std::unique_ptr<Cudnn> cudnn;
  std::unique_ptr<Cutlass> cutlass;
  /// By size. Each `Routes` is done with one before the next begins.
  std::map<uint64_t, Owned<void *>> pinnedOffsets;
  /// Goes before the rest, since freeing that waits for kernels which only this can stop.
  Channels channels;
  /// For each variant.
  std::deque<Task> tasks;
};

} // namespace

std::unique_ptr<Device> openGpuDevice(const schema::Artifact &artifact, Job &job) {
  std::unique_ptr<GpuDevice> device;
  host::Neighbours neighbours = host::Neighbours::find(artifact, job);
  together(job, [&] {
    neighbours.checkOffloadedMemory();
    device =
        std::make_unique<GpuDevice>(artifact, job, Card::ofThisRank(Binding(*artifact.target())));
  });
  device->settle(job);
  together(job, [&] { device->capture(); });
  return device;
}

void checkRoomForAllRanks(const schema::Artifact &artifact) {
  Card card = Card::first(Binding(*artifact.target()));
  card.checkRoomFor(rankCount(artifact));
  std::ignore = Collectives(card.binding());
}

} // namespace lfc::runtime::gpu
