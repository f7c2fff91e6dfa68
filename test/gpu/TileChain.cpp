#include "test/gpu/TileChain.h"

#include "codegen/tiles/Pipeline.h"
#include "test/gpu/HarnessState.h"

namespace lfc::test {

void addTileChain(Kernels &kernels, const TileChain &chain, const Tensor &q, const Tensor &k,
                  const Tensor &v, const Tensor &out, const Tensor &sums) {
  using namespace codegen;
  using namespace codegen::tiles;
  Kernels::State &state = *kernels.state;
  auto types = llvm::map_to_vector(llvm::ArrayRef<const Tensor *>{&q, &k, &v, &out, &sums},
                                   [&](const Tensor *tensor) { return state.typeOf(*tensor); });
  TileBuilder tiles(state.site("chain"), types, 1, chain.warps);
  auto tileOf = [&](unsigned argument, Expr row = 0, Expr column = 0) {
    mlir::gpu::GPUFuncOp function = tiles.kernel().function;
    return GlobalTile{function.getArgument(argument), types[argument], {row, column}};
  };
  int64_t rows = llvm::alignTo(out.shape[0], chain.warps / chain.warpColumns * tiles.limits.rows);
  int64_t size = llvm::alignTo(
      out.shape[1], std::max(tiles.limits.depth, chain.warpColumns * tiles.limits.columns));
  auto turned = [&](const SharedTile &tile) { return chain.transposes ? tile.transposed() : tile; };

  RegisterTile result(tiles.sumsLayout(rows, size, chain.warpColumns), 0.0F);
  {
    TileBuilder::Scope scope(tiles);
    SharedTile queries = chain.transposes ? tiles.shared(size, rows) : tiles.shared(rows, size);
    tiles.copy(tileOf(0), queries);
    Layout scoreLayout = tiles.sumsLayout(rows, chain.keyTile, chain.warpColumns);
    Fragments held;
    if (chain.holdsQueries) {
      tiles.awaitCopies();
      held = tiles.operand(turned(queries), scoreLayout);
    }
    Pipeline pipeline(tiles, chain.stages);
    SharedTile keys = pipeline.add(chain.keyTile, size);
    SharedTile values =
        chain.transposes ? pipeline.add(size, chain.keyTile) : pipeline.add(chain.keyTile, size);
    pipeline.run(
        0, chain.keys, chain.keyTile, {&result.values},
        [&](Expr key, Fetch &fetch) {
          fetch.copy(tileOf(1, key).endingAt(chain.keys), keys);
          fetch.copy(chain.transposes ? tileOf(2, 0, key) : tileOf(2, key), values);
        },
        [&](Expr, const Stage &stage) {
          RegisterTile scores(scoreLayout, 0.0F);
          if (chain.holdsQueries)
            tiles.multiply(scores, held, stage(keys).transposed());
          else
            tiles.multiply(scores, turned(queries), stage(keys).transposed());
          tiles.multiply(result, scores, turned(stage(values)));
        });
  }
  tiles.storeCoalesced(result, tileOf(3));
  tiles.store(tiles.reduceRows(result, std::plus<>()).transposed(), tileOf(4, 0));
  tiles.store(tiles.reduceColumns(result, std::plus<>()), tileOf(4, 1));
  state.kernels.push_back(tiles.kernel());
}

} // namespace lfc::test
