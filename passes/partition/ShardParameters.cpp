#include "dialects/dist/Mesh.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::dist;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_SHARDPARAMETERS
#include "passes/Passes.h.inc"

namespace {

/// The dimension that is split, as `blocks` blocks, each of which has its share of every part.
void interleave(SplitOp split, int64_t blocks) {
  GraphBuilder b(split);
  Tensor whole = b(split.getInput());
  int64_t along = split.getDimension();
  Shape shape(whole.shape());
  shape[along] /= blocks;
  shape.insert(shape.begin() + along, blocks);
  auto sizes = llvm::map_to_vector(split.getParts(),
                                   [&](Value part) { return shapeOf(part)[along] / blocks; });
  for (auto [part, shares] :
       llvm::zip_equal(split.getParts(), whole.reshape(shape).split(along + 1, sizes)))
    part.replaceAllUsesWith(shares.reshape(shapeOf(part)));
  split.erase();
}

/// The dimensions of parameters that a split cuts into parts: a weight's own, or those that make a
/// matmul's columns.
SmallVector<std::pair<ParameterOp, int64_t>, 2> dimensionsParted(SplitOp split,
                                                                 const SymbolTable &symbols) {
  auto parameterOf = [&](Value value) { return parameterBehind(value, symbols); };
  if (!split.getInput().hasOneUse())
    return {};
  if (ParameterOp own = parameterOf(split.getInput()))
    return {{own, split.getDimension()}};
  auto gemm = split.getInput().getDefiningOp<MatmulOp>();
  if (!gemm || !parameterOf(gemm.getRhs()) || split.getDimension() != typeOf(gemm).getRank() - 1)
    return {};
  return {{parameterOf(gemm.getRhs()), gemm.getTransposeRhs() ? 0 : 1},
          {parameterOf(gemm.getBias()), 0}};
}

struct ShardParameters : impl::ShardParametersBase<ShardParameters> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    Mesh mesh(module);
    SymbolTable symbols(module);

    // A rank needs its own share of each part that a matmul or a weight is split into.
    DenseMap<std::pair<Operation *, int64_t>, Shape> runs; // by parameter and dimension
    SmallVector<SplitOp> splits;
    module.walk([&](SplitOp split) { splits.push_back(split); });
    for (SplitOp split : splits) {
      auto parted = dimensionsParted(split, symbols);
      if (parted.empty())
        continue;
      auto [weight, dimension] = parted.front();
      int64_t blocks = mesh.sizeOf(mesh.shardingFor(weight.getAxes()).dimensions[dimension]);
      if (blocks == 1)
        continue;
      for (auto [parameter, own] : parted)
        runs[{parameter, own}] = llvm::map_to_vector<4>(
            split.getParts(), [&](Value part) { return shapeOf(part)[split.getDimension()]; });
      interleave(split, blocks);
    }

    Builder builder(&getContext());
    for (auto parameter : module.getOps<ParameterOp>()) {
      Sharding sharding = mesh.shardingFor(parameter.getAxes());
      if (sharding.cutting().empty())
        continue;
      SmallVector<Attribute> segments;
      for (auto segment : parameter.getSegments().getAsRange<SegmentAttr>()) {
        SmallVector<Attribute> cuts;
        for (auto [dimension, axes] : llvm::enumerate(sharding.dimensions)) {
          if (axes.empty())
            continue;
          // Stacked segments are the parts themselves. A single one has the parts, or the padding.
          Shape own = {segment.getShape()[dimension]}, padded = own;
          if (parameter.getSegments().size() == 1) {
            padded = {parameter.getType().getDimSize(dimension)};
            if (auto parts = runs.find({parameter, dimension}); parts != runs.end())
              own = padded = parts->second;
          }
          for (int64_t &block : padded) {
            if (block % mesh.sizeOf(axes) != 0) {
              parameter.emitOpError() << "cannot share " << block << " elements of dimension "
                                      << dimension << " among " << mesh.sizeOf(axes) << " ranks";
              return signalPassFailure();
            }
            block /= mesh.sizeOf(axes);
          }
          cuts.push_back(CutAttr::get(&getContext(), dimension, builder.getDenseI64ArrayAttr(axes),
                                      builder.getDenseI64ArrayAttr(own),
                                      builder.getDenseI64ArrayAttr(padded)));
        }
        segments.push_back(segment.withCuts(builder.getArrayAttr(cuts))
                               .withOffset(segment.getOffset() / mesh.sizeOf(sharding.cutting())));
      }
      parameter.setSegmentsAttr(builder.getArrayAttr(segments));
    }
  }
};

} // namespace
} // namespace lfc::passes
