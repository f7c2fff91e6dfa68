// What the kernels of a chunked scan have in common.

#pragma once

#include "codegen/tiles/Pipeline.h"
#include "codegen/tiles/scan/ScanPlan.h"

namespace lfc::codegen::scan {

using tiles::Element;
using tiles::GlobalTile;
using tiles::Layout;
using tiles::RegisterTile;
using tiles::SharedTile;

/// A kernel under construction. Each takes the problem's tensors, and then the workspace twice: as
/// bf16 and as f32.
class ChunkKernel : public tiles::TileBuilder {
public:
  ChunkKernel(const KernelSite &site, llvm::StringRef suffix, const Plan &plan, int64_t blocks,
              int64_t warps);

  struct Chunk {
    Expr sequence, number;
  };

  Expr itemOf(const Chunk &chunk, Expr head) const;
  Expr firstTokenOf(const Chunk &chunk) const { return chunk.number * plan.tokens; }
  /// Runs `body` unless the chunk lies past the real tokens.
  void unlessPadding(const Chunk &chunk, llvm::function_ref<void()> body);

  /// A chunk's rows of one head or group, with zeros after the real tokens.
  GlobalTile rowsOf(const StridedArray &tensor, const Chunk &chunk, Expr head,
                    Expr column = 0) const;

  /// What the chunk's tokens add to the state: their values, or a delta rule's updates.
  GlobalTile updatesOf(const Chunk &chunk, Expr head, Expr column = 0) {
    return plan.isDelta ? tileOf(plan.updates, itemOf(chunk, head), 0, column)
                        : rowsOf(at.value, chunk, head, column);
  }

  StridedArray arrayOf(const Section &section);
  /// In one of a section's matrices.
  GlobalTile tileOf(const Section &section, Expr matrix, Expr row = 0, Expr column = 0);
  GlobalTile factorOf(Expr item, Factor factor) {
    return tileOf(plan.factors, item, static_cast<int64_t>(factor));
  }

  /// One token's.
  Expr loadFactor(Expr item, Factor factor, Expr token) {
    return arrayOf(plan.factors)
        .load({item + plan.factors.first, static_cast<int64_t>(factor), token});
  }
  /// Each token's, for each row of `layout`.
  RegisterTile factorsOfRows(Expr item, Factor factor, const Layout &layout) {
    return map(layout.perRow(),
               [&](const Element &e) { return loadFactor(item, factor, e.row()); });
  }

  /// From each token's d_value . update, which is beta^2 times it. Only one block of those that
  /// `share` the item stores it.
  void storeBetaGradient(const RegisterTile &products, const Chunk &chunk, Expr head, Expr share);

  /// A zero for each thread's own part of each row, to add to before `sumRows`.
  static RegisterTile partialSums(const Layout &layout);
  RegisterTile sumRows(const RegisterTile &tile) { return reduceRows(tile, std::plus<>()); }
  /// For each row, the sum of the elementwise products of two tiles of one layout.
  RegisterTile dotRows(const RegisterTile &a, const RegisterTile &b);
  /// Calls `store` once in the block for each row of a `perRow` tile.
  void storeRows(const RegisterTile &tile, llvm::function_ref<void(Expr row, Expr value)> store);
  /// Along a row of one of a section's matrices.
  void storeRows(const RegisterTile &tile, const Section &section, Expr matrix, Expr row);

  const Plan &plan;
  const ScanArguments at;

private:
  mlir::Value narrowWorkspace, wideWorkspace;
};

/// The decays within a chunk, as a block's pipeline brings them for one head after another. A row
/// of weights belongs to the later token of each pair going forward, and to the earlier one going
/// backward.
class ChunkDecays {
public:
  ChunkDecays(ChunkKernel &kernel, tiles::Pipeline &pipeline, ScanDirection direction);

  void fetch(tiles::Fetch &fetch, Expr item) const;

  /// For each row of `layout`: its token's step, and the decay between it and the chunk's edge.
  RegisterTile steps(const tiles::Stage &stage, const Layout &layout) const;
  RegisterTile toEdge(const tiles::Stage &stage, const Layout &layout) const;

  /// Each of `scores`, whose columns are the tokens from `first` on, times the decay between its
  /// two tokens, and if it is `stepped` the earlier one's step. It is zero unless the later sees
  /// the earlier. Both directions round alike, on which the decay's gradient relies.
  RegisterTile weigh(const tiles::Stage &stage, const RegisterTile &scores, int64_t first,
                     bool stepped) const;

private:
  ChunkKernel &kernel;
  bool isForward;
  SharedTile logs, edges, stepSizes;
};

} // namespace lfc::codegen::scan
