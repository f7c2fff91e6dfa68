#include "dialects/dist/Mesh.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::dist;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_SHARDPARAMETERS
#include "passes/Passes.h.inc"

namespace {

/// A product's columns as `blocks` blocks, each of which has its share of every part.
void interleave(SplitOp split, int64_t blocks) {
  GraphBuilder b(split);
  Tensor whole = b(split.getInput());
  Shape shape(whole.shape().drop_back());
  shape.append({blocks, whole.shape().back() / blocks});
  auto sizes = llvm::map_to_vector(split.getParts(),
                                   [&](Value part) { return shapeOf(part).back() / blocks; });
  for (auto [part, shares] :
       llvm::zip_equal(split.getParts(), whole.reshape(shape).split(whole.rank(), sizes)))
    part.replaceAllUsesWith(shares.reshape(shapeOf(part)));
  split.erase();
}

struct ShardParameters : impl::ShardParametersBase<ShardParameters> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    Mesh mesh(module);
    SymbolTable symbols(module);

    // A rank needs its own share of each part that a product is split into.
    DenseMap<std::pair<Operation *, int64_t>, Shape> runs; // by parameter and dimension
    SmallVector<SplitOp> splits;
    module.walk([&](SplitOp split) { splits.push_back(split); });
    for (SplitOp split : splits) {
      auto product = split.getInput().getDefiningOp<MatmulOp>();
      auto parameterOf = [&](Value value) -> ParameterOp {
        auto weight = value ? value.getDefiningOp<WeightOp>() : nullptr;
        return weight ? symbols.lookup<ParameterOp>(weight.getParameter()) : nullptr;
      };
      if (!product || !product->hasOneUse() || !parameterOf(product.getRhs()) ||
          split.getDimension() != typeOf(product).getRank() - 1)
        continue;
      ParameterOp weight = parameterOf(product.getRhs());
      int64_t columns = product.getTransposeRhs() ? 0 : 1;
      int64_t blocks = mesh.sizeOf(mesh.shardingFor(weight.getAxes()).dimensions[columns]);
      if (blocks == 1)
        continue;
      auto sizes =
          llvm::map_to_vector<4>(split.getParts(), [](Value part) { return shapeOf(part).back(); });
      runs[{weight, columns}] = runs[{parameterOf(product.getBias()), 0}] = sizes;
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
