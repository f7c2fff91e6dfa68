#include "runtime/device/gpu/GpuDevice.h"

#include "runtime/device/Slots.h"
#include "runtime/device/gpu/Channels.h"
#include "runtime/device/gpu/Copies.h"
#include "runtime/device/gpu/Libraries.h"
#include "runtime/device/gpu/Task.h"
#include "runtime/device/gpu/base/Stopwatch.h"
#include "runtime/device/host/Sharing.h"
#include "runtime/ranks/Faults.h"
#include "runtime/support/Error.h"
#include "runtime/support/Pulse.h"

#include <algorithm>
#include <deque>
#include <exception>
#include <limits>
#include <map>
#include <new>
#include <utility>

namespace lfc::runtime::gpu {
namespace {

class GpuDevice final : public Device {
public:
  /// Planning may allocate and synchronise, so all of it comes before any capture.
  GpuDevice(const schema::Artifact &artifact, Job &job, GpuInfo info)
      : artifact(artifact), rank(job.rank()), program(MeshPoint(artifact, rank).program()),
        variants(program, {}), extents(artifact),
        gpu(std::move(info), program.arena_bytes(), program.host_bytes()), tuner(gpu), copies(gpu),
        libraries(gpu, tuner, {artifact.deterministic(), !usedChannels(program).empty()}),
        channels(artifact, job, gpu) {
    gpu.explainShortage([&] {
      for (const schema::Module *module : *artifact.modules())
        modules.push_back(load(*module));
    });
    for (const schema::Task *variant : variants.all())
      tasks.emplace_back(gpu, Rounds(artifact, *variant, rank), extents,
                         std::bind_front(&GpuDevice::prepare, this));
    gpu.explainShortage([&] { checkLibraries(gpu.info, libraries, variants.all()); });
  }

  ~GpuDevice() override {
    pulse::Waiting waiting;
    driver.finishStream(gpu.stream());
  }

  /// After an error, a stream may be waiting for a rank that will never answer, and almost all that
  /// the driver takes back waits for every stream. So the device lasts until the error is printed.
  void operator delete(GpuDevice *device, std::destroying_delete_t) {
    auto destroy = [](GpuDevice *own) {
      own->~GpuDevice();
      ::operator delete(own);
    };
    if (!device->mayHangInRelease())
      return destroy(device);
    keepUntilReported(std::shared_ptr<GpuDevice>(device, [destroy](GpuDevice *own) {
      own->tasks.clear();
      own->channels.abort();
      destroy(own);
    }));
  }
  /// For a constructor that throws.
  static void operator delete(void *memory) { ::operator delete(memory); }

  /// All ranks call it together. A timing could choose otherwise in the next run, so a
  /// deterministic artifact keeps the libraries' own choices.
  void settle(Job &job) {
    if (!artifact.deterministic())
      tuner.settle(job, static_cast<int>(artifact.programs()->size()));
    together(job, [&] {
      for (const Task &task : tasks)
        task.warmUp();
      gpu.fillArena(0);
      gpu.finish();
    });
    isConnected = channels.communicates();
    channels.connect();
    together(job, [&] {
      for (Task &task : tasks)
        task.capture();
    });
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
  void setExtents(std::span<const uint32_t> sizes, uint64_t segments) override {
    extents.set(sizes, segments);
  }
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

  std::shared_ptr<std::byte> allocateHostMemory(uint64_t bytes) override {
    Owned<void *> memory = gpu.makePinned(bytes);
    return {static_cast<std::byte *>(memory.get()), [this, memory](std::byte *) {
              if (mayHangInRelease())
                keptMemory.push_back(memory);
            }};
  }

  double measureCopyRate() override try {
    constexpr uint64_t bytes = 256 << 20; // more than caches hold, and less than a GPU keeps spare
    Gpu own(gpu.info, 2 * bytes);
    return 2 * bytes / secondsFor(own, [&] { own.copy(0, bytes, bytes, own.stream()); });
  } catch (const InputError &) {
    return 0;
  }

  uint64_t allocatedBytes() const override { return program.arena_bytes(); }
  std::optional<uint64_t> freeBytes() const override { return gpu.freeBytes(); }
  double peakFlops() const override { return artifact.target()->peak_flops(); }
  std::string name() const override { return gpu.info.name; }

private:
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

  bool mayHangInRelease() const { return isConnected && std::uncaught_exceptions() > 0; }

  void run(const schema::Invocation &invocation) {
    Task &task = tasks[variants.indexFor(invocation)];
    if (measurement)
      task.runEach([&](uint32_t position) {
        measurement->end(invocation, position);
        measurement->timings.back().share = extents.shareOf(task.command(position)).fraction();
      });
    else if (watcher)
      task.runEach([&](uint32_t position) {
        const schema::Command &command = task.command(position);
        (*watcher)(invocation, position, *ShortCommand(command, extents.shareOf(command)));
      });
    else
      task.run();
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

  Enqueue prepare(const schema::Command &command, uint32_t position, Rounds &rounds) {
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
    return libraries.prepare(command);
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
  int rank;
  const schema::Program &program;
  TaskVariants variants;
  Extents extents;
  Gpu gpu;
  const Driver &driver = gpu.driver;
  Owned<void *> outputs = gpu.makePinned((artifact.outputs()->size() + 1) * sizeof(float));
  Owned<Event> outputsRead = gpu.makeEvent();
  Tuner tuner;
  Copies copies;
  std::optional<Measurement> measurement;
  std::vector<Owned<Module>> modules;
  Libraries libraries;
  bool isConnected = false;
  /// From `allocateHostMemory`, and let go of during an error.
  std::vector<Owned<void *>> keptMemory;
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
    device = std::make_unique<GpuDevice>(artifact, job,
                                         GpuInfo::ofThisRank(Binding(*artifact.target())));
  });
  device->settle(job);
  return device;
}

void checkRoomForAllRanks(const schema::Artifact &artifact) {
  GpuInfo info = GpuInfo::first(Binding(*artifact.target()));
  info.checkRoomFor(rankCount(artifact));
  std::ignore = Collectives(info.binding());
}

} // namespace lfc::runtime::gpu
