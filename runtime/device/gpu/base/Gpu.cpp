#include "runtime/device/gpu/base/Gpu.h"

#include "runtime/support/Pulse.h"
#include "runtime/support/Units.h"

#include <algorithm>

namespace lfc::runtime::gpu {
namespace {

constexpr size_t slotCount = 32, slotBytes = 1 << 20;
constexpr uint64_t workspaceAlignment = 256;

} // namespace

Gpu::Gpu(GpuInfo used, uint64_t arenaBytes, uint64_t hostBytes, Priority priority)
    : info(std::move(used)), arenaBytes(arenaBytes) {
  enter();
  ownedStream = makeStream(priority);
  allocateArena();
  if (hostBytes > 0)
    allocateHost(hostBytes);

  staging = makePinned(slotCount * slotBytes);
  for (size_t slot = 0; slot < slotCount; ++slot)
    slotEvents.push_back(makeEvent());
}

/// The primary context is the one that the vendor's libraries use too.
void Gpu::enter() {
  Context primary = nullptr;
  if (Status result = driver.setDevice ? driver.setDevice(info.device)
                                       : driver.retainContext(&primary, info.device))
    throw InputError("cannot use the {}: {}; see whether another program has it", info.name,
                     driver.describe(result));
  if (driver.setDevice)
    return;
  context = {primary,
             [device = info.device, release = driver.releaseContext](Context) { release(device); }};
  driver.check(driver.enterContext(primary), "enter the GPU's context");
}

void Gpu::bindThread() const noexcept {
  if (driver.setDevice)
    driver.setDevice(info.device);
  else
    driver.enterContext(context.get());
}

Owned<Stream> Gpu::makeStream(Priority priority) const {
  int least = 0, greatest = 0;
  driver.check(driver.priorityRange(&least, &greatest), "create a stream");
  Stream created = nullptr;
  driver.check(driver.createStream(&created, driver.library.value("non_blocking_stream"),
                                   priority == Priority::High ? greatest : least),
               "create a stream");
  return {created, driver.destroyStream};
}

Owned<Event> Gpu::makeEvent(bool keepsTime) const {
  Event created = nullptr;
  driver.check(driver.createEvent(&created, keepsTime ? 0 : driver.library.value("untimed_event")),
               "create an event");
  return {created, driver.destroyEvent};
}

Owned<void *> Gpu::makePinned(size_t bytes) const {
  void *pinned = nullptr;
  driver.check(driver.pin(&pinned, bytes, 0), "pin host memory");
  return {pinned, driver.unpin};
}

Owned<void *> Gpu::makeConstant(std::span<const std::byte> bytes) const {
  void *address = nullptr;
  driver.check(driver.allocate(&address, bytes.size()), "allocate a constant");
  Owned<void *> constant(address, driver.free), pinned = makePinned(bytes.size());
  std::ranges::copy(bytes, static_cast<std::byte *>(pinned.get()));
  driver.check(driver.upload(address, pinned.get(), bytes.size(), stream()), "copy to the GPU");
  finish();
  return constant;
}

void Gpu::allocateArena() {
  void *base = nullptr;
  Status result = driver.allocate(&base, std::max<uint64_t>(arenaBytes, 1));
  if (result == driver.library.value("out_of_memory")) {
    size_t free = 0, total = 0;
    driver.check(driver.freeMemory(&free, &total), "measure free memory");
    throw InputError("the artifact needs {:.2f} GiB, but the {} has {:.2f} of {:.2f} GiB free; end "
                     "other programs on it, or compile with a lower memory_limit or "
                     "micro_batch_size",
                     arenaBytes / gibibyte, info.name, free / gibibyte, total / gibibyte);
  }
  driver.check(result, "allocate the arena");
  arena = {base, driver.free};
  fillArena(0);
}

void Gpu::fill(uint64_t offset, uint64_t bytes, std::span<const std::byte> pattern) {
  upload(offset, pattern.first(std::min(bytes, pattern.size())));
  for (uint64_t done = pattern.size(); done < bytes; done *= 2)
    copy(offset, offset + done, std::min(done, bytes - done), stream());
}

void Gpu::fillArena(uint8_t value) const {
  driver.check(driver.fill(at(0), value, arenaBytes, stream()), "fill the arena");
}

std::optional<uint64_t> Gpu::freeBytes() const {
  size_t free = 0, total = 0;
  return driver.freeMemory(&free, &total) == 0 ? std::optional<uint64_t>(free) : std::nullopt;
}

void Gpu::explainShortage(const std::function<void()> &work, uint64_t needed) const try {
  work();
} catch (const std::runtime_error &error) {
  uint64_t free = freeBytes().value_or(needed);
  if (free >= needed)
    throw;
  std::string message = fmt::format(
      "{}. The likely cause is that the {} has only {} MiB free beside the arena of {:.2f} GiB, "
      "and the libraries and graphs may need {} MiB; end other programs on it, or compile with a "
      "lower memory_limit",
      error.what(), info.name, free >> 20, arenaBytes / gibibyte, needed >> 20);
  if (dynamic_cast<const InputError *>(&error))
    throw InputError("{}", message);
  throw RunError("{}", message);
}

void Gpu::allocateHost(uint64_t bytes) {
  void *pinned = nullptr;
  if (Status result = driver.pin(&pinned, bytes, 0))
    throw InputError("cannot pin {:.2f} GiB of host memory for offloading: {}; end other programs "
                     "on this machine, or compile with less under `offload`",
                     bytes / gibibyte, driver.describe(result));
  host = {pinned, driver.unpin};
  std::fill_n(static_cast<std::byte *>(pinned), bytes, std::byte{0});
}

Gpu::Workspace Gpu::workspace(const schema::Range *range) const {
  if (!range)
    return {};
  uint64_t skipped = std::min(range->bytes(), -range->offset() % workspaceAlignment);
  return {at(range->offset() + skipped), range->bytes() - skipped};
}

void Gpu::upload(uint64_t offset, std::span<const std::byte> bytes) {
  if (offset >= schema::hostBase) {
    finish();
    std::ranges::copy(bytes, static_cast<std::byte *>(at(offset)));
    return;
  }
  for (size_t done = 0; done < bytes.size(); done += slotBytes) {
    std::span piece = bytes.subspan(done, std::min(slotBytes, bytes.size() - done));
    std::byte *slot = static_cast<std::byte *>(staging.get()) + nextSlot * slotBytes;
    Event copied = slotEvents[nextSlot].get();
    nextSlot = (nextSlot + 1) % slotCount;
    await(copied);
    std::ranges::copy(piece, slot);
    driver.check(driver.upload(at(offset + done), slot, piece.size(), stream()), "copy to the GPU");
    record(copied, stream());
  }
}

void Gpu::download(uint64_t offset, std::span<std::byte> bytes) const {
  if (offset < schema::hostBase)
    startDownload(offset, bytes);
  finish();
  if (offset >= schema::hostBase)
    std::copy_n(static_cast<std::byte *>(at(offset)), bytes.size(), bytes.begin());
}

void Gpu::startDownload(uint64_t offset, std::span<std::byte> bytes) const {
  pulse::Waiting waiting;
  driver.check(driver.download(bytes.data(), at(offset), bytes.size(), stream()),
               "copy from the GPU");
}

void Gpu::copy(uint64_t source, uint64_t target, uint64_t bytes, Stream stream) const {
  Driver::Copy start = source >= schema::hostBase   ? driver.upload
                       : target >= schema::hostBase ? driver.download
                                                    : driver.copy;
  driver.check(start(at(target), at(source), bytes, stream), "start a copy");
}

void Gpu::record(Event event, Stream stream) const {
  driver.check(driver.recordEvent(event, stream), "record an event");
}

void Gpu::await(Stream stream, Event event) const {
  driver.check(driver.streamWait(stream, event, 0), "order two streams");
}

void Gpu::await(Event event) const {
  pulse::Waiting waiting;
  driver.check(driver.finishEvent(event), "finish earlier work");
}

void Gpu::finish() const {
  pulse::Waiting waiting;
  driver.check(driver.finishStream(stream()), "finish earlier work");
}

Enqueue Gpu::capture(std::vector<Enqueue> commands) const {
  auto enqueueAll = [all = std::move(commands)] {
    for (const Enqueue &enqueue : all)
      enqueue();
  };
  if (!driver.beginCapture)
    return enqueueAll;

  // Relaxed, because a library may allocate for a call that it sees captured.
  driver.check(driver.beginCapture(stream(), driver.library.value("relaxed_capture")),
               "start to capture a task");
  Graph captured = nullptr;
  try {
    enqueueAll();
  } catch (...) {
    if (driver.endCapture(stream(), &captured) == 0)
      driver.destroyGraph(captured);
    throw;
  }
  driver.check(driver.endCapture(stream(), &captured), "capture a task");
  Owned<Graph> graph(captured, driver.destroyGraph);

  GraphInstance made = nullptr;
  driver.check(driver.instantiate(&made, captured, driver.library.value("instantiate_flags")),
               "instantiate a graph");
  Owned<GraphInstance> instance(made, driver.destroyInstance);
  if (driver.uploadGraph)
    driver.check(driver.uploadGraph(made, stream()), "upload a graph");
  return [this, instance] {
    driver.check(driver.launchGraph(instance.get(), stream()), "start a task");
  };
}

} // namespace lfc::runtime::gpu
