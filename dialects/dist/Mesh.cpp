#include "dialects/dist/Mesh.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::dist {

Mesh::Mesh(Operation *inside) : context(inside->getContext()) {
  auto module =
      isa<ModuleOp>(inside) ? cast<ModuleOp>(inside) : inside->getParentOfType<ModuleOp>();
  if (auto meshes = module.getOps<MeshOp>(); !meshes.empty())
    op = *meshes.begin();
}

ArrayRef<int64_t> Mesh::sizes() const {
  static constexpr int64_t alone = 1;
  return op ? op.getSizes() : ArrayRef(alone);
}

int64_t Mesh::sizeOf(ArrayRef<int64_t> axes) const {
  int64_t size = 1;
  for (int64_t axis : axes)
    size *= sizes()[axis];
  return size;
}

Axes Mesh::stageAxes() const { return llvm::to_vector<4>(llvm::seq<int64_t>(1, sizes().size())); }

Axes Mesh::axesFor(StringRef name) const {
  return op && op.getLayout() ? axesOf(op.getLayout()->getAs<ArrayAttr>(name.split('+').first))
                              : Axes();
}

Sharding Mesh::shardingFor(ArrayAttr names) const {
  Sharding sharding;
  for (StringRef name : names.getAsValueRange<StringAttr>()) {
    Axes axes = axesFor(name), taken = sharding.cutting();
    llvm::erase_if(axes, [&](int64_t axis) { return llvm::is_contained(taken, axis); });
    sharding.dimensions.push_back(axes);
  }
  return sharding;
}

void Mesh::rememberSharding(Operation *user, Value operand) const {
  if (Sharding sharding = shardingOf(operand); !sharding.cutting().empty())
    user->setDiscardableAttr(blockOfKey, attributeOf(sharding));
}

Axes Mesh::rememberedAxes(Operation *user, int64_t dimension) const {
  auto sharding = user->getAttrOfType<ShardingAttr>(blockOfKey);
  return sharding ? shardingOf(sharding).dimensions[dimension] : Axes();
}

Tensor Mesh::allGather(Tensor x, ArrayRef<int64_t> axes, int64_t dimension) const {
  return collective(CollectiveKind::AllGather, x, channel("activations", axes), dimension);
}

Tensor Mesh::reduceScatter(Tensor x, ArrayRef<int64_t> axes, int64_t dimension) const {
  return collective(CollectiveKind::ReduceScatter, x, channel("activations", axes), 0, dimension);
}

Axes Mesh::attentionHeads() const { return axesOf(op ? op.getAttentionHeadsAttr() : nullptr); }

Axes Mesh::ring() const { return axesOf(op ? op.getRingAttr() : nullptr); }

int64_t Mesh::ringWindow() const {
  return op && op.getRingWindow() > 0 ? op.getRingWindow() : sizeOf(ring());
}

bool Mesh::scatters() const { return op && op.getScatters(); }

Axes Mesh::axesOf(ArrayAttr names) const {
  Axes axes;
  for (Attribute name : names ? names.getValue() : ArrayRef<Attribute>())
    axes.push_back(op ? llvm::find(op.getAxes(), name) - op.getAxes().begin() : 1);
  return axes;
}

ArrayAttr Mesh::namesOf(ArrayRef<int64_t> axes) const {
  return ArrayAttr::get(
      context, llvm::map_to_vector(axes, [&](int64_t axis) { return op.getAxes()[axis]; }));
}

Sharding Mesh::shardingOf(ShardingAttr attribute) const {
  Sharding sharding{{}, unionOf(axesOf(attribute.getUnreduced()), {})};
  for (auto names : attribute.getDimensions().getAsRange<ArrayAttr>())
    sharding.dimensions.push_back(axesOf(names));
  return sharding;
}

ShardingAttr Mesh::attributeOf(const Sharding &sharding) const {
  auto dimensions = llvm::map_to_vector(
      sharding.dimensions, [&](const Axes &axes) -> Attribute { return namesOf(axes); });
  return ShardingAttr::get(context, ArrayAttr::get(context, dimensions),
                           sharding.unreduced.empty() ? nullptr : namesOf(sharding.unreduced));
}

Sharding Mesh::shardingOf(Value value) const {
  auto result = dyn_cast<OpResult>(value);
  auto all = result ? result.getOwner()->getAttrOfType<ArrayAttr>(shardingsKey) : nullptr;
  return all ? shardingOf(cast<ShardingAttr>(all[result.getResultNumber()]))
             : Sharding::replicated(shapeOf(value).size());
}

void Mesh::setShardings(Operation *owner, ArrayRef<Sharding> shardings) const {
  auto attributes = llvm::map_to_vector(
      shardings, [&](const Sharding &sharding) -> Attribute { return attributeOf(sharding); });
  owner->setDiscardableAttr(shardingsKey, ArrayAttr::get(context, attributes));
}

Shape Mesh::localShape(ArrayRef<int64_t> global, const Sharding &sharding) const {
  Shape local(global);
  for (auto [size, axes] : llvm::zip_equal(local, sharding.dimensions))
    size /= sizeOf(axes);
  return local;
}

ChannelAttr Mesh::channel(StringRef carries, ArrayRef<int64_t> axes,
                          ArrayRef<int64_t> pipelineRanks) const {
  return ChannelAttr::get(context, StringAttr::get(context, carries), namesOf(axes),
                          sizeOf(axes) * std::max<int64_t>(1, pipelineRanks.size()), pipelineRanks);
}

ChannelAttr Mesh::everyone() const {
  return channel("totals", stageAxes(),
                 llvm::to_vector(llvm::seq(pipelineRanks() > 1 ? pipelineRanks() : 0)));
}

Tensor Mesh::slice(Tensor whole, const Sharding &sharding, const Axes &zigzag) const {
  SmallVector<Attribute> shares;
  for (auto [dimension, axes] : llvm::enumerate(sharding.dimensions))
    for (int64_t axis : axes)
      shares.push_back(
          ShareAttr::get(context, dimension, axis, sizeOf(axis), llvm::is_contained(zigzag, axis)));
  if (shares.empty())
    return whole;
  GraphBuilder &b = whole.getBuilder();
  Value coordinates = b.input("coordinates", std::ssize(sizes()), b.getI32Type());
  return b(SliceOp::create(b, typeOf(whole).clone(localShape(whole.shape(), sharding)), whole,
                           coordinates, b.getArrayAttr(shares)));
}

Tensor Mesh::slice(Tensor whole, const Sharding &sharding) const {
  return slice(whole, sharding, ring());
}

Tensor Mesh::block(Tensor whole, int64_t dimension, ArrayRef<int64_t> axes) const {
  Sharding sharding = Sharding::replicated(whole.rank());
  sharding.dimensions[dimension] = Axes(axes);
  return slice(whole, sharding, {});
}

Tensor Mesh::position(GraphBuilder &builder, ArrayRef<int64_t> axes) const {
  return block(builder.iota(sizeOf(axes), 0), 0, axes).reshape({});
}

Tensor collective(CollectiveKind kind, Tensor x, ChannelAttr channel, int64_t joined,
                  int64_t dealt) {
  if (channel.getMembers() == 1)
    return x;
  Type type = typeOf(x).clone(shapeAfter(kind, channel.getMembers(), x.shape(), joined, dealt));
  GraphBuilder &b = x.getBuilder();
  return b(CollectiveOp::create(b, type, kind, x, channel, joined, dealt, nullptr));
}

Tensor permute(Tensor x, ChannelAttr channel, ArrayRef<int64_t> sources) {
  GraphBuilder &b = x.getBuilder();
  return b(CollectiveOp::create(b, x.getType(), CollectiveKind::Permute, x, channel, 0, 0,
                                b.getDenseI64ArrayAttr(sources)));
}

} // namespace lfc::dist
