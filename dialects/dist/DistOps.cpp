#include "dialects/dist/Dist.h"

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
      (name == stageKey && isa<IntegerAttr>(value)) || (name == partsKey && isa<StringAttr>(value)))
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
  if (getAttentionHeads())
    llvm::append_range(used, *getAttentionHeads());
  if (getRing())
    used.push_back(getRingAttr());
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
  if (!(*this)->hasAttr(shardingsKey))
    return verifyCollective(*this, getKind(), getChannel(), getSources(), shapeOf(getInput()),
                            shapeOf(getResult()), getJoined(), getDealt());
  if (getInput().getType() != getType())
    return emitOpError() << "is part of a global graph, so it must keep its input's type";
  return success();
}

OpOperand *CollectiveOp::getOverwritten() {
  return getKind() == CollectiveKind::AllReduce ? &getInputMutable() : nullptr;
}

bool CollectiveOp::needsDenseMemory() { return true; }

} // namespace lfc::dist
