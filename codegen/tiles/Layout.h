// Which of a block's threads holds which elements of a tile.

#pragma once

#include "codegen/targets/Target.h"

#include "llvm/ADT/SmallVector.h"

namespace lfc::codegen::tiles {

/// Register r of thread t holds the element at `registers[r]` plus `threads[b]` for each bit b that
/// is set in t. Threads that differ only in bits that add nothing hold copies.
struct Layout {
  int64_t rows = 0, columns = 0;
  llvm::SmallVector<Offset, 10> threads;
  llvm::SmallVector<Offset> registers;

  /// Neighbouring threads hold neighbouring runs of `run` elements of a row, which suits global
  /// memory. `run` is a power of two that divides `columns`.
  static Layout coalesced(int64_t rows, int64_t columns, int64_t run, int64_t threads);

  Layout transposed() const;
  /// Of one number for each row, or each column, held by all the threads that hold a part of it.
  Layout perRow() const;
  Layout perColumn() const { return transposed().perRow().transposed(); }

  /// The registers come in aligned runs of so many neighbours in a row: a power of two.
  int64_t runLength() const;
  /// The bits of a thread's number that add nothing.
  int64_t copyBits() const;

  bool operator==(const Layout &) const = default;
};

} // namespace lfc::codegen::tiles
