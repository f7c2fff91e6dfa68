#pragma once

#include "runtime/artifact/Artifact_generated.h"
#include "runtime/device/cuda/Driver.h"

#include <functional>
#include <span>
#include <vector>

namespace lfc::runtime::cuda {

/// The first card that CUDA_VISIBLE_DEVICES leaves visible.
struct Card {
  /// Throws InputError if there is none.
  static Card first();

  std::string chip() const { return "sm_" + std::to_string(10 * major + minor); }
  /// Whether a cubin for `architecture` runs here.
  bool runs(std::string_view architecture) const;

  CUdevice device = 0;
  std::string name;
  int major = 0, minor = 0;
  size_t totalBytes = 0;
};

/// Puts a prepared command on the GPU's stream.
using Enqueue = std::function<void()>;

/// A card in use: its context, the one stream that orders all work, and the zeroed arena.
class Gpu {
public:
  Gpu(const Card &card, uint64_t arenaBytes);

  CUstream stream() const { return ownedStream.get(); }
  /// A device address.
  void *at(uint64_t offset) const { return static_cast<std::byte *>(arena.get()) + offset; }

  struct Workspace {
    void *data = nullptr;
    uint64_t bytes = 0;
  };
  /// The part of a range, if any, that has the alignment that the libraries need.
  Workspace workspace(const schema::Range *range) const;

  void upload(uint64_t offset, std::span<const std::byte> bytes);
  void download(uint64_t offset, std::span<std::byte> bytes) const;

  /// Records the commands as a graph, without running them.
  Owned<CUgraphExec> capture(std::span<const Enqueue> commands) const;

  const Driver &driver = Driver::get();

private:
  void allocateArena(const Card &card, uint64_t bytes);

  Owned<CUcontext> context;
  Owned<CUstream> ownedStream;
  Owned<void *> arena;

  /// Uploads pass through a ring of pinned slots, so the host waits only when it is a whole ring
  /// ahead. A slot's event marks the end of the copy that last read it.
  Owned<void *> staging;
  std::vector<Owned<CUevent>> slotEvents;
  size_t nextSlot = 0;
};

} // namespace lfc::runtime::cuda
