#include "dialects/dist/Dist.h"
#include "dialects/graph/Fusion.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

#include "dialects/dist/DistDialect.cpp.inc"
#include "dialects/dist/DistEnums.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "dialects/dist/DistAttrs.cpp.inc"
#define GET_OP_CLASSES
#include "dialects/dist/DistOps.cpp.inc"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::dist {
namespace {

bool isAxisList(Attribute list) {
  auto axes = dyn_cast<ArrayAttr>(list);
  return axes && llvm::all_of(axes, llvm::IsaPred<StringAttr>);
}

bool describesResults(Attribute value, Operation *op) {
  auto shardings = dyn_cast<ArrayAttr>(value);
  return shardings && llvm::equal(shardings, op->getResults(), [](Attribute each, Value result) {
           auto sharding = dyn_cast<ShardingAttr>(each);
           return sharding && sharding.getDimensions().size() == shapeOf(result).size();
         });
}

} // namespace

void DistDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "dialects/dist/DistAttrs.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "dialects/dist/DistOps.cpp.inc"
      >();
}

LogicalResult DistDialect::verifyOperationAttribute(Operation *op, NamedAttribute attribute) {
  StringRef name = attribute.getName();
  Attribute value = attribute.getValue();
  if (name == shardingsKey && !describesResults(value, op))
    return op->emitOpError() << "needs a sharding for each result, with axes for each dimension";
  if (name == shardingsKey || (name == blockOfKey && isa<ShardingAttr>(value)) ||
      ((name == stageKey || name == secondStageKey || name == leadKey) &&
       isa<IntegerAttr>(value)) ||
      (name == closesKey && isa<UnitAttr>(value)) ||
      (name == layersKey && isa<DenseI64ArrayAttr>(value)) ||
      ((name == partsKey || name == secondPartsKey) && isa<StringAttr>(value)))
    return success();
  return op->emitOpError() << "has " << name << " = " << value << ", which means nothing";
}

LogicalResult ShardingAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                   ArrayAttr dimensions, ArrayAttr unreduced) {
  SmallVector<Attribute> lists(dimensions.getValue());
  if (unreduced)
    lists.push_back(unreduced);
  llvm::SmallDenseSet<Attribute> used;
  for (Attribute list : lists) {
    if (!isAxisList(list))
      return emitError() << list << " is no list of axes";
    for (Attribute axis : cast<ArrayAttr>(list))
      if (!used.insert(axis).second)
        return emitError() << "axis " << axis << " is used twice";
  }
  return success();
}

LogicalResult MeshOp::verify() {
  if (getAxes().empty() || getAxes().size() != getSizes().size() ||
      llvm::any_of(getSizes(), [](int64_t size) { return size < 1; }))
    return emitOpError() << "needs a positive size for each axis, and the pipeline's axis";
  SmallVector<Attribute> used;
  for (NamedAttribute entry : getLayout().value_or(DictionaryAttr::get(getContext()))) {
    if (!isAxisList(entry.getValue()))
      return emitOpError() << "maps " << entry.getName() << " to no list of axes";
    llvm::append_range(used, cast<ArrayAttr>(entry.getValue()));
  }
  for (ArrayAttr axes : {getAttentionHeadsAttr(), getRingAttr()})
    if (axes)
      llvm::append_range(used, axes);
  for (Attribute axis : used)
    if (!llvm::is_contained(getAxes(), axis))
      return emitOpError() << "has no axis " << axis;
  return success();
}

Shape shapeAfter(CollectiveKind kind, int64_t members, ArrayRef<int64_t> shape, int64_t joined,
                 int64_t dealt) {
  Shape after(shape);
  if (deals(kind))
    after[dealt] /= members;
  if (joins(kind))
    after[joined] *= members;
  return after;
}

LogicalResult verifyCollective(Operation *op, CollectiveKind kind, ChannelAttr channel,
                               std::optional<ArrayRef<int64_t>> sources, ArrayRef<int64_t> input,
                               ArrayRef<int64_t> result, int64_t joined, int64_t dealt) {
  int64_t members = channel.getMembers();
  if (members < 2 || (joins(kind) && joined >= std::ssize(input)) ||
      (deals(kind) && (dealt >= std::ssize(input) || input[dealt] % members != 0)) ||
      ArrayRef(shapeAfter(kind, members, input, joined, dealt)) != result)
    return op->emitOpError() << "cannot turn shape [" << input << "] into [" << result << "] among "
                             << members << " members";
  if (sources.has_value() != (kind == CollectiveKind::Permute))
    return op->emitOpError() << "needs sources if it is a permute, and only then";
  if (!sources)
    return success();
  auto everyone = llvm::to_vector(llvm::seq(members));
  if (!std::ranges::is_permutation(*sources, everyone) ||
      llvm::any_of(everyone, [&](int64_t member) { return (*sources)[member] == member; }))
    return op->emitOpError() << "needs each of its " << members
                             << " members to be the source of one other, but has [" << *sources
                             << "]";
  return success();
}

LogicalResult CollectiveOp::verify() {
  if (isRouted(getKind()))
    return emitOpError() << "has no routes; that takes a dist.exchange";
  if (isHandover(getKind()))
    return emitOpError() << "has no owners; that takes a dist.handover";
  if (!(*this)->hasAttr(shardingsKey))
    return verifyCollective(*this, getKind(), getChannel(), getSources(), shapeOf(getInput()),
                            shapeOf(getResult()), getJoined(), getDealt());
  if (getInput().getType() != getType())
    return emitOpError() << "is part of a global graph, so it must keep its input's type";
  return success();
}

MutableArrayRef<OpOperand> CollectiveOp::getOverwritten() {
  return (*this)->getOpOperands().take_front(getKind() == CollectiveKind::AllReduce);
}

LogicalResult verifyHandover(Operation *op, CollectiveKind kind, ChannelAttr channel, Value source,
                             Value target, OwnershipAttr ownership) {
  int64_t members = channel.getMembers();
  if (!isHandover(kind) || !ownership || members < 2 || ownership.getParts() < 1 ||
      ownership.getShards() < 1 || members % (ownership.getParts() * ownership.getShards()) != 0)
    return op->emitOpError() << "needs runs that go to owners or come from them, and parts and "
                             << "shards that divide its " << members << " members";
  int64_t sharded = typeOf(source).getNumElements(), owned = typeOf(target).getNumElements();
  if (kind == CollectiveKind::FromOwners)
    std::swap(sharded, owned);
  for (RunAttr run : ownership.getRuns())
    if (std::min({run.getShardOffset(), run.getStart(), run.getCount() - 1, run.getOwner(),
                  run.getPlace(), run.getStride()}) < 0 ||
        run.getOwner() >= members || run.getShardOffset() + run.getShardLength() > sharded ||
        run.getStart() + run.getCount() > run.getShardLength() * ownership.getShards() ||
        run.getPlace() + (ownership.getParts() - 1) * run.getStride() + run.getCount() > owned)
      return op->emitOpError() << "has " << run << ", which lies outside its members or tensors";
  return success();
}

LogicalResult HandoverOp::verify() {
  return verifyHandover(*this, getKind(), getChannel(), getInput(), getResult(), getOwnership());
}

LogicalResult verifyExchange(Operation *op, CollectiveKind kind, ChannelAttr channel, Value source,
                             Value target, Value routes) {
  ArrayRef<int64_t> table = shapeOf(routes), from = shapeOf(source), to = shapeOf(target);
  int64_t members = channel.getMembers();
  if (!isRouted(kind) || from.size() != 2 || to.size() != 2 || from[1] != to[1])
    return op->emitOpError() << "needs rows of one length, which go to experts or come from them";
  if (table.size() != 2 || table[0] != members || table[1] < 2 || (table[1] - 1) % members != 0)
    return op->emitOpError() << "needs the offsets of " << members
                             << " members, which share the experts evenly, but has "
                             << routes.getType();
  return success();
}

LogicalResult ExchangeOp::verify() {
  if (getInit() && getInit().getType() != getType())
    return emitOpError() << "cannot fill " << getInit().getType() << " as " << getType();
  return verifyExchange(*this, getKind(), getChannel(), getInput(), getResult(), getRoutes());
}

LogicalResult RepeatOp::verifyRegions() {
  Block &body = getBody().front();
  SmallVector<Type> arguments(getOperandTypes());
  arguments.push_back(RankedTensorType::get({}, IntegerType::get(getContext(), 32)));
  auto yield = dyn_cast<YieldOp>(body.getTerminator());
  if (!yield || !llvm::equal(body.getArgumentTypes(), arguments) ||
      !llvm::equal(getCarried().getTypes(), getResultTypes()) ||
      !llvm::equal(yield.getOperandTypes(), getResultTypes()))
    return emitOpError() << "needs a body that takes its operands and the round, and yields what "
                         << "it carries";
  for (auto [carried, next] : llvm::zip_equal(getOverwritten(), yield.getValues())) {
    Value first = next;
    while (initOf(first))
      first = initOf(first)->get();
    if (first != body.getArgument(carried.getOperandNumber()))
      return emitOpError() << "yields a value that is not built in the place of its argument";
  }
  if (!body.getOps<RepeatOp>().empty())
    return emitOpError() << "cannot hold another";
  return success();
}

MutableArrayRef<OpOperand> RepeatOp::getOverwritten() { return getCarriedMutable(); }

/// What is gathered is larger than its source, and is gathered again. Any other exchange is
/// repeated only with its whole layer, and that of a token's statistics or of routes not even then.
bool CollectiveOp::isSaved(Checkpointing mode) {
  Value source = sourceOf(getInput());
  Operation *from = source ? source.getDefiningOp() : nullptr;
  if (sums(getKind()))
    return mode != Checkpointing::Full || isa_and_present<ReduceOp>(from);
  return isa_and_present<DispatchOp>(from) ||
         (getKind() == CollectiveKind::AllToAll && mode != Checkpointing::Full);
}

} // namespace lfc::dist
