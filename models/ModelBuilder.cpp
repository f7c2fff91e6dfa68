#include "models/ModelBuilder.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {
namespace {

Shape sizesOf(ArrayRef<Axis> axes) {
  return llvm::map_to_vector<4>(axes, [](Axis axis) { return axis.size; });
}

BatchShape batchFor(ModelBuilder::Mode mode, const BatchShape &whole) {
  using enum ModelBuilder::Mode;
  if (mode == Train || mode == Evaluate)
    return whole;
  if (mode == Encode)
    return {.batchSize = whole.sequences, .length = 1, .sequence = whole.sequence};
  int64_t width = mode == Decode ? 1 : whole.chunk;
  return {.batchSize = whole.replicas,
          .length = whole.sequences * width,
          .sequence = whole.sequence,
          .slots = whole.sequences,
          .counted = whole.counted && width > 1};
}

} // namespace

ModelBuilder::ModelBuilder(ModuleOp module, BatchShape whole, Mode mode, const Balancing &balancing,
                           const Objective &objective)
    : graph::GraphBuilder(module.getContext()), batch(batchFor(mode, whole)), mode(mode),
      balancing(balancing), objective(objective), symbols(module) {
  constexpr std::array names = {"train", "evaluate", "prefill", "score", "decode", "encode"};
  task = beginTask(module, names.at(static_cast<size_t>(mode)));
  task->setDiscardableAttr(batchKey, BatchAttr::get(getContext(), batch.sequence, batch.slots,
                                                    batch.counted, generates()));
}

ModelBuilder::ModelBuilder(const ModelBuilder &first, StringRef owner)
    : graph::GraphBuilder(first.getContext()), batch(first.batch), mode(Mode::Evaluate),
      objective(first.objective), symbols(first.symbols.getOp()), task(first.task), owner(owner) {
  restoreInsertionPoint(first.saveInsertionPoint());
  namePrefix = owner.str() + "/";
}

Tensor ModelBuilder::positions() {
  return separatesSequences() || generates() ? tokenInput("positions") : Tensor();
}

Tensor ModelBuilder::allPositions() {
  Tensor given = positions();
  return given ? given : keyPlaces();
}

Tensor ModelBuilder::keyPlaces() {
  return generates() ? positions() : iota({batch.batchSize, batch.length}, 1);
}

void ModelBuilder::minimizeMean(Tensor sum, double coefficient) {
  if (coefficient != 0)
    MinimizeOp::create(*this, sum * coefficient / scalarInput("row_count"));
}

SegmentAttr ModelBuilder::segmentFor(const Twine &name, ArrayRef<int64_t> shape,
                                     const Initializer &initializer, ArrayAttr matrices) {
  DrawAttr draw;
  if (initializer.distribution)
    draw = DrawAttr::get(getContext(), *initializer.distribution,
                         getDenseF32ArrayAttr(llvm::to_vector_of<float>(initializer.bounds)));
  return SegmentAttr::get(getContext(), getStringAttr(namePrefix + name),
                          getDenseI64ArrayAttr(shape), 0, getF32FloatAttr(initializer.mean),
                          getF32FloatAttr(initializer.stddev), initializer.zeroRow.value_or(-1),
                          nullptr, nullptr, matrices, draw);
}

Tensor ModelBuilder::use(ArrayRef<Axis> axes, SegmentAttr segment, FloatAttr rate) {
  if (axes.empty())
    return use(Axis{"scalar", 1}, segment, rate).reshape({});
  StringAttr symbol = segment.getName();
  auto type = RankedTensorType::get(sizesOf(axes), getF32Type());
  if (!symbols.lookup(symbol)) {
    auto names = llvm::map_to_vector(axes, [](Axis axis) { return axis.name; });
    OpBuilder plain(task);
    symbols.insert(ParameterOp::create(plain, getLoc(), symbol.getValue(), type,
                                       getStrArrayAttr(names), getArrayAttr(segment), nullptr, 0,
                                       nullptr, owner.empty() ? rate : nullptr,
                                       owner.empty() ? nullptr : frozenFor(getContext(), owner)));
  }
  return {*this, WeightOp::create(*this, type, symbol)};
}

Tensor ModelBuilder::weight(const Twine &name, ArrayRef<Axis> axes, const Initializer &initializer,
                            ArrayRef<std::string> matrices) {
  auto names = llvm::to_vector_of<StringRef>(matrices);
  return use(axes, segmentFor(name, sizesOf(axes), initializer,
                              names.empty() ? nullptr : getStrArrayAttr(names)));
}

Tensor ModelBuilder::correctionBias(const Twine &name, ArrayRef<int64_t> shape) {
  return use(Axis{"scores", shape.back()}, segmentFor(name, shape, {}),
             getF32FloatAttr(balancing.biasUpdateRate.value_or(0.001)));
}

/// It is stored as a correction bias that never moves.
Tensor ModelBuilder::buffer(const Twine &name, ArrayRef<Axis> axes,
                            const Initializer &initializer) {
  return use(axes, segmentFor(name, sizesOf(axes), initializer), getF32FloatAttr(0))
      .apply<DetachOp>();
}

Tensor ModelBuilder::scalarBuffer(const Twine &name, double initial) {
  return buffer(name, Axis{"scalar", 1}, {.mean = initial}).reshape({});
}

Tensor ModelBuilder::indexBuffer(const Twine &name, ArrayRef<Axis> axes, int64_t bound) {
  return buffer(name, axes,
                {.distribution = Distribution::Indices, .bounds = {static_cast<double>(bound)}});
}

void ModelBuilder::offerSlices(const Twine &matrix, StringRef title,
                               const SliceFunction &function) {
  if (!isTraining())
    return;
  StringAttr name = getStringAttr(matrix);
  SliceFunctionOp offer =
      trace(getContext(), title, symbols.lookup<ParameterOp>(name).getType().getShape(), function)
          .release();
  offer.setMatricesAttr(getArrayAttr(name));
  OpBuilder(task).insert(offer);
}

Tensor ModelBuilder::tiedWeight(Tensor original, StringRef alias) {
  auto use = original.getDefiningOp<WeightOp>();
  auto parameter = symbols.lookup<ParameterOp>(use.getParameter());
  auto own = cast<SegmentAttr>(parameter.getSegments()[0]);
  parameter.setSegmentsAttr(
      getArrayAttr(SegmentAttr::get(getContext(), own.getName(), own.getShape(), own.getOffset(),
                                    own.getMean(), own.getDeviation(), own.getZeroRow(),
                                    getStrArrayAttr(alias), nullptr, nullptr, own.getDraw())));
  return {*this, WeightOp::create(*this, use.getType(), use.getParameterAttr())};
}

} // namespace lfc::models
