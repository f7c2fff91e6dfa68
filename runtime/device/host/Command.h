#pragma once

#include "runtime/device/Extents.h"
#include "runtime/device/host/Workers.h"

namespace lfc::runtime::host {

/// What a command is prepared for.
struct Context {
  std::byte *arena;
  const VectorRoutines &routines;
  int threads;
  Share share;
};

/// One of an artifact's commands, with its addresses resolved and its work divided.
/// Its result never depends on the number of threads.
class Command {
public:
  virtual ~Command() = default;

  /// For each thread.
  virtual int64_t scratchFloats() const { return 0; }
  virtual void run(Workers &workers) const = 0;
};

} // namespace lfc::runtime::host
