// A tile is a small matrix that one block works on: in its registers, in its shared memory, or as
// a part of a tensor in global memory. These are values of the generator, and emit nothing.

#pragma once

#include "codegen/gpu/KernelBuilder.h"
#include "codegen/tiles/Layout.h"

#include <functional>
#include <optional>

namespace lfc::codegen::tiles {

/// One register's element. Its place in the tile is the thread's first element's, plus an offset
/// that is known now: a comparison is cheapest with the offset alone on one side.
struct Element {
  Expr firstRow, firstColumn;
  Offset offset;

  Expr row() const { return firstRow + offset.row; }
  Expr column() const { return firstColumn + offset.column; }
};

struct RegisterTile {
  RegisterTile() = default;
  RegisterTile(const Layout &layout, Expr each)
      : layout(layout), values(layout.registers.size(), each) {}

  /// An element of this layout. A tile of one number for each row, or column, is broadcast.
  Expr operator[](const Element &element) const { return values[registerOf(element.offset)]; }
  Expr &operator[](const Element &element) { return values[registerOf(element.offset)]; }
  size_t registerOf(Offset offset) const;
  RegisterTile transposed() const;

  Layout layout;
  /// In the order of the layout's registers. Loops and branches carry these.
  Exprs values;
};

/// Stored in panels of up to 128 bytes a row, whose 16-byte chunks are swizzled as TMA and wgmma
/// have them. So rows and columns are both read with no bank conflict, on any target.
struct SharedTile {
  int64_t rows() const { return isTransposed ? stored.column : stored.row; }
  int64_t columns() const { return isTransposed ? stored.row : stored.column; }
  SharedTile transposed() const;
  /// It starts at a multiple of 8 stored rows, and of 16 bytes.
  SharedTile slice(Offset first, int64_t rows, int64_t columns) const;
  /// Of a stored place in the whole tile, but for the swizzle.
  int64_t indexOf(Offset place) const {
    return (place.column / panelColumns * panelRows + place.row) * panelColumns +
           place.column % panelColumns;
  }

  mlir::Value array;
  /// Where the whole tile begins in `array`, and from one of a pipeline's stages to the next.
  Expr start = 0;
  int64_t stageSize = 0;
  /// The whole tile's panels, in elements.
  int64_t panelRows = 0, panelColumns = 0;
  bool isSwizzled = false;
  /// The slice, as it is stored.
  Offset first, stored;
  bool isTransposed = false;
  /// Whether to a matmul each bf16 is a pair of E4M3 along k, which is then the stored columns. In
  /// bytes, the instructions for both have the same layouts, so nothing else needs to know.
  bool holdsFp8 = false;
};

/// Where a tile lies in a kernel's argument. Its columns run along the last dimension. Elements
/// outside the tensor are read as zeros, and are not written.
struct GlobalTile {
  /// Also leaves out the rows whose coordinate is `end` or more.
  GlobalTile endingAt(Expr end) const;

  struct Row {
    /// In elements, from the row at `origin`: a multiple of 16 bytes, or of the tensor's strides.
    Expr distance;
    Expr exists;
  };
  /// A gather, or a scatter: each element's row lies where `row` says.
  GlobalTile withRows(std::function<Row(const Element &)> row) const;

  /// How many elements one access may take: a power of two, of at most 16 bytes.
  int64_t accessWidth() const;

  mlir::Value array;
  mlir::MemRefType type;
  /// The coordinates of the tile's first element. The last is a multiple of `accessWidth`.
  Exprs origin;
  int64_t rowDimension = 0;
  /// In bytes, of the argument's address.
  int64_t alignment = 16;

  std::optional<Expr> rowEnd;
  std::function<Row(const Element &)> rowAt;
};

/// A matmul's left operand as the tensor cores take it: bf16 pairs, in registers.
struct Fragments {
  Layout layout;
  Exprs words;
};

int64_t elementBytesOf(mlir::Value array);

} // namespace lfc::codegen::tiles
