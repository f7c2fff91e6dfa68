#include "passes/BlockUtils.h"
#include "passes/Passes.h"
#include "passes/optimizer/PackedWords.h"
#include "passes/optimizer/Storage.h"

#include <numbers>

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_ADDINITIALIZER
#include "passes/Passes.h.inc"

namespace {

/// sin(x) for |x| <= pi / 2, to f32's precision, by Taylor's series. Unlike a library's sine it
/// vectorises, and is the same on every target.
Tensor smallSine(Tensor x) {
  Tensor square = x * x, series = x.filled(1);
  for (int n = 11; n > 1; n -= 2)
    series = series * square * (-1.0 / (n * (n - 1))) + 1;
  return x * series;
}

/// A block of a named tensor: along a dimension that has several runs, that of one run.
struct LocalPart {
  const dist::Mesh &mesh;
  SegmentAttr segment;
  size_t run = 0;

  /// The named shape. Only rows are ever padded, and that changes no element's index.
  Shape paddedShape() const {
    Shape shape(segment.getShape().asArrayRef());
    for (CutAttr cut : segment.getCutList())
      shape[cut.getDimension()] = llvm::sum_of(paddedRuns(cut));
    return shape;
  }

  /// This rank's elements of a tensor of the padded shape.
  Tensor of(Tensor whole) const {
    dist::Sharding sharding = dist::Sharding::replicated(whole.rank());
    for (CutAttr cut : segment.getCutList()) {
      sharding.dimensions[cut.getDimension()] = dist::Axes(cut.getAxes().asArrayRef());
      if (cut.getRuns().size() > 1)
        whole = whole.split(cut.getDimension(), paddedRuns(cut))[run];
    }
    return mesh.slice(whole, sharding, /*zigzag=*/{});
  }

  Shape paddedRuns(CutAttr cut) const {
    return llvm::map_to_vector<4>(cut.getBlocks().asArrayRef(), [&](int64_t block) {
      return block * mesh.sizeOf(cut.getAxes().asArrayRef());
    });
  }
};

/// Box and Muller's transform. Half a turn of the sine has the distribution of a whole one.
Tensor standardNormal(GraphBuilder &b, const LocalPart &part) {
  Tensor state = b.randomState("init", part.segment.getName().getValue());
  auto uniform = [&](int64_t draw) { return part.of(b.random(state, part.paddedShape(), draw)); };
  Tensor radius = ((1 - uniform(0)).apply<math::LogOp>() * -2).apply<math::SqrtOp>();
  return radius * smallSine((uniform(1) + -0.5) * std::numbers::pi);
}

/// log(exp(x) - 1), for x above 0. Near 0 a series keeps the digits that the difference would lose.
Tensor inverseSoftplus(Tensor x) {
  Tensor series = x * (x * (x * (1.0 / 6) + -0.5) + 1);
  Tensor rest = select(less(x, x.filled(0.02)), series, 1 - (-x).apply<math::ExpOp>());
  return x + rest.apply<math::LogOp>();
}

Tensor sampleDistribution(const LocalPart &part, Tensor row) {
  GraphBuilder &b = row.getBuilder();
  DrawAttr draw = part.segment.getDraw();
  ArrayRef<float> bounds = draw.getBounds();
  auto between = [&](double low, double high) {
    Tensor state = b.randomState("init", part.segment.getName().getValue());
    return part.of(b.random(state, part.paddedShape())) * (high - low) + low;
  };
  if (draw.getDistribution() == Distribution::Uniform)
    return between(bounds[0], bounds[1]);
  if (draw.getDistribution() == Distribution::Indices) // a product may round up to the count
    return atMost(between(0, bounds[0]).to(row.element()), row.filled(bounds[0] - 1)).widened();
  if (draw.getDistribution() == Distribution::LogOfUniform)
    return between(bounds[0], bounds[1]).apply<math::LogOp>();
  if (draw.getDistribution() == Distribution::LogCounts)
    return (row.widened() + 1).apply<math::LogOp>();
  Tensor steps = between(std::log(bounds[0]), std::log(bounds[1])).apply<math::ExpOp>();
  return inverseSoftplus(atLeast(steps, bounds[2]));
}

Tensor initialValues(GraphBuilder &b, const LocalPart &part) {
  SegmentAttr segment = part.segment;
  Tensor row = part.of(b.iota(part.paddedShape(), 0));
  Tensor values =
      b.constant(typeOf(row).clone(b.getF32Type()), segment.getMean().getValueAsDouble());
  if (double deviation = segment.getDeviation().getValueAsDouble(); deviation != 0)
    values = values + standardNormal(b, part) * deviation;
  if (segment.getDraw())
    values = sampleDistribution(part, row);
  if (ArrayRef<int64_t> own = segment.getShape(); !own.empty() && own[0] < part.paddedShape()[0])
    values = select(less(row, row.filled(own[0])), values, values.filled(0));
  if (segment.getZeroRow() < 0)
    return values;
  return select(equal(row, row.filled(segment.getZeroRow())), values.filled(0), values);
}

Tensor initialValues(GraphBuilder &b, const dist::Mesh &mesh, SegmentAttr segment) {
  b.setName(segment.getName().getValue());
  for (CutAttr cut : segment.getCutList())
    if (size_t runs = cut.getRuns().size(); runs > 1)
      return concat(
          llvm::map_to_vector(llvm::seq(runs),
                              [&](size_t run) { return initialValues(b, {mesh, segment, run}); }),
          cut.getDimension());
  return initialValues(b, {mesh, segment});
}

/// A shard can begin anywhere in a tensor, so a rank draws the whole bucket and keeps its own.
void initializeGroup(GraphBuilder &b, GroupOp group, const Storage &storage) {
  StateOp masters = storage.state(group.getMastersAttr());
  bool isSplit = storage.splitsMasters(group);
  Type drawn = isSplit ? b.getF32Type() : masters.getType().getElementType();
  auto write = [&](int64_t offset, Tensor values) {
    if (isSplit) {
      SplitMasters split = splitMasters(values);
      b.write(storage.wordsOf(group), offset, split.words);
      values = split.weights;
    }
    b.write(masters, offset, values);
  };
  SmallVector<std::pair<int64_t, Tensor>> pieces;
  for (ParameterOp parameter : storage.membersOf(group))
    for (auto segment : parameter.getSegments().getAsRange<SegmentAttr>()) {
      pieces.emplace_back(parameter.getOffset() + segment.getOffset(),
                          initialValues(b, storage.mesh, segment).to(drawn));
      if (group.getShards() == 1)
        write(pieces.back().first, pieces.back().second);
    }
  if (group.getShards() > 1)
    write(0, storage.mesh.block(layFlat(b, group.getLength(), pieces), 0,
                                storage.mesh.axesOf(group.getSummed())));
}

struct AddInitializer : impl::AddInitializerBase<AddInitializer> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    Storage storage(module);
    if (failed(storage.checkGrouped()))
      return signalPassFailure();
    GraphBuilder b(&getContext());
    auto isOwn = [](GroupOp group, StorageKind kind) {
      return storageKindOf(group) == kind && ownerOf(group).empty();
    };
    auto isKept = [&](StorageKind kind) {
      return llvm::any_of(module.getOps<GroupOp>(),
                          [&](GroupOp group) { return isOwn(group, kind); });
    };
    for (int64_t rank = 0; rank < storage.mesh.pipelineRanks(); ++rank) {
      auto draw = [&](StringRef entry, StorageKind kind) {
        func::FuncOp task = beginTaskIn(b, module, entry, rank, entry);
        for (GroupOp group : storage.groupsOn(rank))
          if (draws && isOwn(group, kind))
            initializeGroup(b, group, storage);
        eraseUnused(task.front());
      };
      draw("initialize", StorageKind::Masters);
      if (draws && isKept(StorageKind::Base) && !isKept(StorageKind::Nf4) &&
          !isKept(StorageKind::Mxfp4))
        draw("initialize_base", StorageKind::Base);

      b.setName("refresh");
      func::FuncOp task = beginTaskIn(b, module, "refresh", rank, "refresh");
      for (GroupOp group : storage.groupsOn(rank))
        if (!group.getScalesAttr())
          storage.writeCopies(
              group, b.read(storage.state(group.getMastersAttr()), 0, group.getShardLength()));
      eraseUnused(task.front());
    }
  }
};

} // namespace
} // namespace lfc::passes
