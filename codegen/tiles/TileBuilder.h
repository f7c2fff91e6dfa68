// Builds a kernel from operations on tiles, for any target with tensor cores. A kernel names no
// instruction: the target's description says which there are, and how their fragments are laid out.
//
// All of a block's threads call each of these together, outside any branch in which they differ.

#pragma once

#include "codegen/tiles/Tiles.h"

namespace lfc::codegen::tiles {

/// What a kernel needs to know to choose its tiles.
struct TileLimits {
  explicit TileLimits(const GpuDescription &gpu);

  /// A warp's part of a matmul's sums is a multiple of these, and so is the depth that is summed.
  int64_t rows, columns, depth;
  int64_t warpWidth;
  /// For tiles. Each takes a multiple of `sharedAlignment`.
  int64_t sharedBytes, sharedAlignment;
  /// Whether copies to shared memory bypass the registers. If not, two stages are as good as more.
  bool hasAsyncCopies;
  /// Whether wgmma runs the matmuls that have a multiple of 4 warps along their rows.
  bool hasWarpgroups;
  /// Whether sums that have one warp along their columns are the next matmul's left operand as
  /// they lie. If not, they pass through shared memory, as bf16.
  bool chainsInRegisters;
};

class TileBuilder : public KernelBuilder {
public:
  /// `warps` is a power of two. The GPU has an `mma`.
  TileBuilder(const KernelSite &site, llvm::ArrayRef<mlir::MemRefType> operands, int64_t blocks,
              int64_t warps);

  using KernelBuilder::load;
  using KernelBuilder::store;

  //===-- Registers --===//

  void forEach(const Layout &layout, llvm::function_ref<void(const Element &)> body);
  RegisterTile map(const Layout &layout, llvm::function_ref<Expr(const Element &)> body);
  /// False in the threads that only hold copies.
  Expr isOwner(const Layout &layout);

  using Combine = llvm::function_ref<Expr(Expr, Expr)>;
  /// Each thread's own part of each row, combined, which costs no shuffle. It is indexed as a
  /// `perRow` tile is, and `reduceRows` finishes it.
  RegisterTile reduceOwn(const RegisterTile &tile, Combine combine);
  /// Gives the layout's `perRow`, or `perColumn`. What spans warps passes through shared memory.
  RegisterTile reduceRows(const RegisterTile &tile, Combine combine);
  RegisterTile reduceColumns(const RegisterTile &tile, Combine combine) {
    return reduceRows(tile.transposed(), combine).transposed();
  }
  /// Through shared memory, as `element`: f32 or bf16.
  RegisterTile convert(const RegisterTile &tile, const Layout &layout, mlir::Type element);

  //===-- Shared memory --===//

  /// Of bf16 unless told. With several `stages` it is the first of so many copies.
  SharedTile shared(int64_t rows, int64_t columns, mlir::Type element = {}, int64_t stages = 1);
  /// A flat array.
  mlir::Value scratch(int64_t size, mlir::Type element);

  /// Frees the shared memory that was taken while it lived. Whoever writes there next needs a
  /// barrier first, which all that is declared here and takes memory of its own begins with.
  class Scope {
  public:
    explicit Scope(TileBuilder &tiles) : tiles(tiles), before(tiles.sharedInUse) {}
    Scope(const Scope &) = delete;
    ~Scope() { tiles.sharedInUse = before; }

  private:
    TileBuilder &tiles;
    int64_t before;
  };

  /// What was stored in shared memory before it may be loaded, or multiplied, after it.
  void barrier(); // NOLINT(bugprone-derived-method-shadowing-base-method): that one has no fence

  //===-- Moving tiles --===//

  // Accesses are as wide as the layout's runs. Loads widen bf16 to f32, and stores round.
  RegisterTile load(const SharedTile &from, const Layout &layout);
  RegisterTile load(const GlobalTile &from, const Layout &layout);
  /// Of the memory's own type.
  RegisterTile loadRaw(const SharedTile &from, const Layout &layout);
  RegisterTile loadRaw(const GlobalTile &from, const Layout &layout);
  /// So many neighbours in a stored row, from a place that each thread names for itself.
  Exprs loadRun(const SharedTile &from, Expr row, Expr column, int64_t count);
  /// Likewise for one f32.
  void storeElement(const SharedTile &to, Expr row, Expr column, Expr value);
  void store(const RegisterTile &tile, const SharedTile &to);
  void store(const RegisterTile &tile, const GlobalTile &to);
  /// In whole 16-byte chunks, through shared memory of the tile's size.
  void storeCoalesced(const RegisterTile &tile, const GlobalTile &to);

  /// The layout in which a tile is copied, and whose elements a `GlobalTile::withRows` then gets.
  Layout copyLayout(const GlobalTile &tile, int64_t rows, int64_t columns) const;
  /// It has landed after `awaitCopies`, or in the first round of the next pipeline. `to` is not
  /// transposed, and is of `from`'s type.
  void copy(const GlobalTile &from, const SharedTile &to);
  void awaitCopies();

  //===-- Matmuls --===//

  /// The layout of a matmul's sums, with so many warps along the columns and the rest along the
  /// rows. Layouts with the same rows and `warpColumns` have the same `perRow`.
  Layout sumsLayout(int64_t rows, int64_t columns, int64_t warpColumns = 1) const;

  /// The left operand of a matmul into `sums`, for one that is used more than once. A wgmma must
  /// not take it from outside its loop: ptxas 13.0 may give those registers to a later wgmma's.
  Fragments operand(const SharedTile &a, const Layout &sums);
  Fragments operand(const RegisterTile &a, const Layout &sums);

  /// Starts sums += a x b, for [m, k] and [k, n] of bf16. Either may be transposed at no cost on
  /// NVIDIA; elsewhere it is fastest where k is the stored columns. Until it is awaited, only
  /// further matmuls may touch `sums`, and nothing may overwrite the operands.
  void startMultiply(RegisterTile &sums, const SharedTile &a, const SharedTile &b);
  void startMultiply(RegisterTile &sums, const Fragments &a, const SharedTile &b);
  void startMultiply(RegisterTile &sums, const RegisterTile &a, const SharedTile &b) {
    startMultiply(sums, operand(a, sums.layout), b);
  }
  /// Waits for all but the last `pending` matmuls that were started. It is called for each tile of
  /// sums before that is read.
  void await(RegisterTile &sums, int64_t pending = 0);

  template <class Left>
  void multiply(RegisterTile &sums, const Left &a, const SharedTile &b) {
    startMultiply(sums, a, b);
    await(sums);
  }

  /// sums = a x b, in the registers that `sums` had. ptxas would give each of a loop's wgmmas its
  /// own.
  void multiplyOver(RegisterTile &sums, const SharedTile &a, const SharedTile &b);

  const TileLimits limits;

private:
  friend class Pipeline;
  friend class Fetch;

  /// The place of this thread's first element.
  std::pair<Expr, Expr> originOf(llvm::ArrayRef<Offset> threads);
  mlir::Value allocate(int64_t size, mlir::Type element, int64_t alignment);
  /// A copy in new shared memory, which all threads may load.
  SharedTile staged(const RegisterTile &tile, mlir::Type element);
  /// Where in its array a tile's elements lie, for a thread that `threads` places. Both those and
  /// the offsets that the result takes go by stored rows and columns.
  std::function<Expr(Offset)> addressing(const SharedTile &tile, llvm::ArrayRef<Offset> threads);
  bool copiesAsync(const GlobalTile &from, const SharedTile &to) const;
  void copyAsync(const GlobalTile &from, const SharedTile &to, std::optional<Expr> wanted);

  /// Of a's fragments from k = `begin` to `end`, and of those of b^T for the step at `k`.
  Layout leftLayout(const Layout &sums, int64_t begin, int64_t end) const;
  Layout rightLayout(const Layout &sums, int64_t k) const;
  Exprs loadWords(const SharedTile &tile, const Layout &layout);
  void multiplyByWarps(RegisterTile &sums, llvm::function_ref<Exprs(int64_t k)> left,
                       const SharedTile &b);
  bool suitsWarpgroups(const Layout &sums, const SharedTile &b) const;
  void multiplyByWarpgroups(RegisterTile &sums, const Fragments *inRegisters,
                            const SharedTile *inShared, const SharedTile &b,
                            bool overwrites = false);
  bool usesWarpgroups(const Layout &sums) const;
  void waitForWarpgroups(RegisterTile &sums, int64_t pending);

  /// The target's instruction, with its operands swapped if sums then chain in registers.
  MmaDescription mma;
  bool swapsOperands;
  mlir::Value arena;
  int64_t sharedInUse = 0;
  /// Whether a `copy` has been emitted that nothing has waited for.
  bool hasLooseCopies = false;
};

} // namespace lfc::codegen::tiles
