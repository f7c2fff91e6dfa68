#pragma once

#include "runtime/artifact/Tables.h"
#include "runtime/device/gpu/base/GpuInfo.h"

#include <functional>
#include <span>
#include <vector>

namespace lfc::runtime::gpu {

/// Puts a prepared command on the GPU's stream.
using Enqueue = std::function<void()>;

/// A GPU in use: its context, the stream that orders all work, and the zeroed arena and host
/// memory.
class Gpu {
public:
  enum class Priority { Normal, High };

  Gpu(GpuInfo info, uint64_t arenaBytes, uint64_t hostBytes = 0,
      Priority priority = Priority::Normal);

  /// The driver keeps the current GPU by thread. Should this fail, so does the next call.
  void bindThread() const noexcept;

  Stream stream() const { return ownedStream.get(); }
  /// A device address, or from `hostBase` on one in pinned memory.
  void *at(uint64_t offset) const {
    return static_cast<std::byte *>((offset < schema::hostBase ? arena : host).get()) +
           offset % schema::hostBase;
  }

  struct Workspace {
    void *data = nullptr;
    uint64_t bytes = 0;
  };
  /// The part of a range, if any, that has the alignment that the libraries need.
  Workspace workspace(const schema::Range *range) const;

  void upload(uint64_t offset, std::span<const std::byte> bytes);
  void download(uint64_t offset, std::span<std::byte> bytes) const;

  /// Starts a copy of a range to another, each in the arena or in host memory.
  void copy(uint64_t source, uint64_t target, uint64_t bytes, Stream stream) const;
  /// The same from the arena to any host memory, on the GPU's own stream. Unless that memory is
  /// pinned, it waits for the copy.
  void startDownload(uint64_t offset, std::span<std::byte> bytes) const;
  /// Repeats a pattern over a range of the arena.
  void fill(uint64_t offset, uint64_t bytes, std::span<const std::byte> pattern);
  /// Sets each of the arena's bytes.
  void fillArena(uint8_t value) const;

  /// What the driver has left to give out, if it can say.
  std::optional<uint64_t> freeBytes() const;
  /// Runs `work`, in which the driver or a library takes memory beside the arena. They report a
  /// shortage in obscure ways, so an error says so if less than `needed` is free.
  void explainShortage(const std::function<void()> &work, uint64_t needed = 256 << 20) const;

  /// Waits for the stream.
  void finish() const;
  void record(Event event, Stream stream) const;
  /// Holds the stream back until the event's last record, or the host.
  void await(Stream stream, Event event) const;
  void await(Event event) const;

  Owned<Stream> makeStream(Priority priority) const;
  Owned<Event> makeEvent(bool keepsTime = false) const;
  /// Host memory that the GPU copies to and from directly.
  Owned<void *> makePinned(size_t bytes) const;

  /// A few bytes that a library needs to keep, outside the arena.
  Owned<void *> makeConstant(std::span<const std::byte> bytes) const;

  /// What enqueues all the commands: a graph that is recorded now, where the driver has those.
  Enqueue capture(std::vector<Enqueue> commands) const;

  const GpuInfo info;
  const Driver &driver = *info.driver;
  const uint64_t arenaBytes;

private:
  void enter();
  void allocateArena();
  void allocateHost(uint64_t bytes);

  Owned<Context> context;
  Owned<Stream> ownedStream;
  Owned<void *> arena, host;

  /// Uploads pass through a ring of pinned slots, so the host waits only when it is a whole ring
  /// ahead. A slot's event marks the end of the copy that last read it.
  Owned<void *> staging;
  std::vector<Owned<Event>> slotEvents;
  size_t nextSlot = 0;
};

} // namespace lfc::runtime::gpu
