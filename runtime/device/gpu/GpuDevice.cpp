#include "runtime/device/gpu/GpuDevice.h"

#include "runtime/device/Slots.h"
#include "runtime/device/gpu/Channels.h"
#include "runtime/device/gpu/Copies.h"
#include "runtime/device/gpu/Kernels.h"
#include "runtime/device/gpu/Libraries.h"
#include "runtime/device/gpu/Replacements.h"
#include "runtime/device/gpu/Task.h"
#include "runtime/device/gpu/base/Stopwatch.h"
#include "runtime/device/host/Sharing.h"
#include "runtime/ranks/Faults.h"
#include "runtime/support/Error.h"
#include "runtime/support/Pulse.h"

#include <algorithm>
#include <deque>
#include <exception>
#include <map>
#include <new>
#include <utility>

namespace lfc::runtime::gpu {
namespace {

class GpuDevice final : public Device {
public:
  /// Planning may allocate and synchronise, so all of it comes before any capture.
  GpuDevice(const schema::Artifact &artifact, Job &job, GpuInfo info, const TileChoices &choices)
      : artifact(artifact), rank(job.rank()), program(MeshPoint(artifact, rank).program()),
        variants(program, choices), extents(artifact),
        gpu(std::move(info), program.arena_bytes(), program.host_bytes()), tuner(gpu), copies(gpu),
        kernels(artifact, gpu),
        libraries(gpu, tuner, {artifact.deterministic(), !usedChannels(program).empty()}),
        channels(artifact, job, gpu) {
    for (const schema::Task *variant : variants.all())
      tasks.emplace_back(gpu, Rounds(artifact, *variant, rank), extents,
                         std::bind_front(&GpuDevice::prepare, this));
    kernels.uploadTensorMaps();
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

  uint64_t allocatedBytes() const override {
    return program.arena_bytes() + kernels.allocatedBytes();
  }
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
        const schema::Command &command = task.command(position);
        if (isEmpty(command))
          return;
        measurement->end(invocation, position);
        measurement->timings.back().share = extents.shareOf(command).fraction();
        measurement->timings.back().isReplaced = command.operation_as_Launches() != nullptr;
      });
    else if (watcher)
      task.runEach([&](uint32_t position) {
        const schema::Command &command = task.command(position);
        (*watcher)(invocation, position, *ShortCommand(command, extents.shareOf(command)));
      });
    else
      task.run();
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
      return kernels.prepare(*launch);
    if (const schema::Launches *launches = command.operation_as_Launches())
      return kernels.prepare(*launches);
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
  Kernels kernels;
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
  GpuInfo info;
  together(job, [&] {
    neighbours.checkOffloadedMemory();
    info = GpuInfo::ofThisRank(Binding(*artifact.target()));
  });
  TileChoices choices = chooseReplacements(artifact, job, info);
  together(job, [&] { device = std::make_unique<GpuDevice>(artifact, job, info, choices); });
  device->settle(job);
  return device;
}

void checkRoomForAllRanks(const schema::Artifact &artifact) {
  GpuInfo info = GpuInfo::first(Binding(*artifact.target()));
  info.checkRoomFor(rankCount(artifact));
  std::ignore = Collectives(info.binding());
}

} // namespace lfc::runtime::gpu
