#include "codegen/fusion/ElementEmitter.h"

#include "codegen/Philox.h"

#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::codegen {
namespace {

/// No access is wider than 16 bytes, so a longer vector needs no more.
int64_t alignmentOf(ShapedType vector) {
  return std::min<int64_t>(16, vector.getNumElements() * elementBytes(vector));
}

} // namespace

ElementEmitter::ElementEmitter(ImplicitLocOpBuilder &builder, const KernelPlan &plan,
                               ValueRange arguments, const ElementOptions &options)
    : b(builder), plan(plan), options(options),
      index(builder, builder.getIntegerType(options.indexBits)), arguments(arguments) {
  for (BlockArgument input : plan.getBody().getArguments())
    inMemory[input] = input.getArgNumber();
}

//===-- Values --===//

ElementEmitter::Key ElementEmitter::keyOf(Value value, const Position &position) {
  Key key = {value.getAsOpaquePointer()};
  for (Value coordinate : position.coordinates)
    key.push_back(coordinate.getAsOpaquePointer());
  if (position.wide)
    key.push_back(nullptr);
  return key;
}

void ElementEmitter::define(Value value, const Position &position, Value element) {
  emitted[keyOf(value, position)] = element;
}

void ElementEmitter::markStored(unsigned output) {
  inMemory[plan.getResults()[output]] = plan.argumentOfOutput(output);
}

Value ElementEmitter::emit(Value value, const Position &position) {
  if (auto known = emitted.find(keyOf(value, position)); known != emitted.end())
    return known->second;
  Value element = inMemory.contains(value) ? load(inMemory[value], position)
                                           : compute(cast<OpResult>(value), position);
  define(value, position, element);
  return element;
}

Value ElementEmitter::compute(OpResult value, const Position &position) {
  ArrayRef<Value> at = position.coordinates;
  bool wide = position.wide;
  return TypeSwitch<Operation *, Value>(value.getOwner())
      .Case([&](arith::ConstantOp op) {
        auto scalar = cast<SplatElementsAttr>(op.getValue()).getSplatValue<TypedAttr>();
        return splat(arith::ConstantOp::create(b, scalar), wide);
      })
      .Case([&](IotaOp op) -> Value {
        Value first = splat(IndexMath(b, b.getI32Type()).from(at[op.getDimension()]), wide);
        if (!wide || op.getDimension() != vectorDimension(shapeOf(op)))
          return first;
        auto lanes = b.getI32VectorAttr(llvm::to_vector(llvm::seq<int32_t>(options.width)));
        return arith::AddIOp::create(b, first, arith::ConstantOp::create(b, lanes));
      })
      .Case([&](BroadcastOp op) {
        Position source{{}, wide && followsVectors(op)};
        for (int64_t dimension : op.getDimensions())
          source.coordinates.push_back(at[dimension]);
        return splat(emit(op.getInput(), source), wide);
      })
      .Case([&](ReshapeOp op) {
        ArrayRef<int64_t> from = shapeOf(op.getInput()), to = shapeOf(op);
        size_t same = std::ranges::mismatch(from, to).in1 - from.begin();
        Position source{Coordinates(at.take_front(same)), wide};
        Value rest = index.linearize(at.drop_front(same), to.drop_front(same));
        llvm::append_range(source.coordinates, index.delinearize(rest, from.drop_front(same)));
        return emit(op.getInput(), source);
      })
      .Case([&](SplitOp op) {
        if (wide && separatesPairs(op)) {
          auto [early, late] = pairsAt(position, shapeOf(value));
          Value first = emit(op.getInput(), early), second = emit(op.getInput(), late);
          return shuffle(first, second,
                         [&](int64_t lane) { return 2 * lane + value.getResultNumber(); });
        }
        Position source = position;
        Value &along = source.coordinates[op.getDimension()];
        along = index.add(along, op.getStart(value.getResultNumber()));
        return emit(op.getInput(), source);
      })
      .Case([&](EmbeddingOp op) {
        Value id = index.from(emit(op.getIds(), {Coordinates(at.drop_back())}));
        return emit(op.getTable(), {{id, at.back()}, wide});
      })
      .Case([&](SliceOp op) { return slice(op, position); })
      .Case([&](CopyOp op) { return emit(op.getInput(), position); })
      .Case([&](LogisticOp op) -> Value {
        auto flags = options.approximate ? arith::FastMathFlags::afn : arith::FastMathFlags::none;
        Value one = literal(1, wide);
        Value negated = arith::NegFOp::create(b, emit(op.getInput(), position));
        Value exponential = math::ExpOp::create(b, negated, flags);
        return arith::DivFOp::create(b, one, arith::AddFOp::create(b, one, exponential), flags);
      })
      .Case<RandomOp, RandomAtOp>([&](auto op) { return random(op, position); })
      .Case([&](ReduceOp op) { return reduceInPlace(op, position); })
      .Default([&](Operation *op) { return elementwise(op, position); });
}

/// An `arith` or `math` op means the same on a vector as on a tensor.
Value ElementEmitter::elementwise(Operation *op, const Position &position) {
  auto operands =
      llvm::map_to_vector(op->getOperands(), [&](Value value) { return emit(value, position); });
  Operation *copy = b.insert(op->clone());
  copy->setOperands(operands);
  copy->setLoc(b.getLoc());
  Value result = copy->getResult(0);
  result.setType(typeFor(typeOf(result).getElementType(), position.wide));

  auto allow = [&](arith::FastMathFlags flags) {
    copy->setAttr(cast<arith::ArithFastMathInterface>(copy).getFastMathAttrName(),
                  arith::FastMathFlagsAttr::get(b.getContext(), flags));
  };
  if (isa<arith::AddFOp, arith::SubFOp, arith::MulFOp>(op))
    allow(arith::FastMathFlags::contract);
  if (isa<math::ExpOp>(op) && options.approximate)
    allow(arith::FastMathFlags::afn);
  return result;
}

/// Undoes the shares, the last one first.
Value ElementEmitter::slice(SliceOp op, Position position) {
  Shape sizes(shapeOf(op));
  for (Attribute each : llvm::reverse(op.getShares())) {
    auto share = cast<ShareAttr>(each);
    Value &at = position.coordinates[share.getDimension()];
    int64_t &size = sizes[share.getDimension()];
    Value rank = index.from(emit(op.getCoordinates(), {{index.constant(share.getCoordinate())}}));
    if (share.getZigzag()) {
      // The late piece follows the early one, with two pieces between for each later rank.
      Value later = arith::SubIOp::create(b, index.constant(share.getCount() - 1), rank);
      Value early = index.add(index.multiply(rank, size / 2), at);
      at = arith::SelectOp::create(b, index.isBelow(at, size / 2), early,
                                   index.add(early, index.multiply(later, size)));
    } else {
      at = index.add(index.multiply(rank, size), at);
    }
    size *= share.getCount();
  }
  return emit(op.getInput(), position);
}

/// A reduction that leaves the last dimension is a loop inside each of its elements.
Value ElementEmitter::reduceInPlace(ReduceOp op, const Position &position) {
  assert(!op.isRowReduction() && "a row's reduction is defined before any stage that reads it");
  ArrayRef<int64_t> dimensions = op.getDimensions();
  auto sizes =
      llvm::map_to_vector(dimensions, [&](int64_t d) { return shapeOf(op.getInput())[d]; });
  auto step = [&](Value number, ValueRange total) -> SmallVector<Value> {
    Position source = position;
    for (auto [d, coordinate] : llvm::zip_equal(dimensions, index.delinearize(number, sizes)))
      source.coordinates.insert(source.coordinates.begin() + d, coordinate);
    return {combine(op.getKind(), total[0], emit(op.getInput(), source))};
  };
  return loop(index.constant(0), index.constant(ShapedType::getNumElements(sizes)),
              identityOf(op.getKind(), position.wide), step)[0];
}

Value ElementEmitter::random(RandomOp op, const Position &position) {
  constexpr int64_t firstSequenceWord = 3;
  IndexMath global(b, b.getI64Type());
  ArrayRef<int64_t> shape = shapeOf(op);
  Value sequence = global.from(emit(op.getState(), {{index.constant(firstSequenceWord)}}));
  Value first =
      global.add(global.multiply(sequence, ShapedType::getNumElements(shape.drop_front())),
                 global.from(index.linearize(position.coordinates, shape)));
  return uniforms(op.getState(), op.getDraw(), position.wide, true,
                  [&](int64_t lane) { return global.add(first, lane); });
}

Value ElementEmitter::random(RandomAtOp op, const Position &position) {
  IndexMath global(b, b.getI64Type());
  Value tokens = emit(op.getTokens(), position), places = emit(op.getPlaces(), position);
  return uniforms(op.getState(), op.getDraw(), position.wide,
                  op.getStride() > 1 && columnsOf(shapeOf(op)) > 1, [&](int64_t lane) {
                    auto own = [&](Value all) {
                      return global.from(position.wide ? vector::ExtractOp::create(b, all, lane)
                                                       : all);
                    };
                    return global.add(global.multiply(own(tokens), op.getStride()), own(places));
                  });
}

/// `RandomState` in Artifact.fbs defines the numbers.
Value ElementEmitter::uniforms(Value site, int64_t drawNumber, bool wide, bool areConsecutive,
                               function_ref<Value(int64_t)> elementOfLane) {
  IndexMath words(b, b.getI32Type()), global(b, b.getI64Type());
  auto state = [&](int64_t word) { return emit(site, {{index.constant(word)}}); };
  std::array key = {state(0), state(1)};
  Value step = state(2), draw = words.constant(drawNumber);

  // One call gives the four words of each of `count` counters, from the one that holds `element`.
  auto philox = [&](Value element, int64_t count) {
    SmallVector<Value> low, high;
    for (int64_t next = 0; next < count; ++next) {
      Value counter = global.add(global.divide(element, 4), next);
      low.push_back(words.from(counter));
      high.push_back(words.from(global.divide(counter, int64_t{1} << 32)));
    }
    auto pack = [&](ValueRange lanes) -> Value {
      if (count == 1)
        return lanes[0];
      return vector::FromElementsOp::create(b, VectorType::get(count, b.getI32Type()), lanes);
    };
    return emitPhilox(b, b.getLoc(),
                      {pack(low), pack(high), pack(SmallVector<Value>(count, step)),
                       pack(SmallVector<Value>(count, draw))},
                      key);
  };

  int64_t width = wide ? options.width : 1;
  SmallVector<Value> lanes;
  if (width % 4 == 0 && areConsecutive) {
    std::array<Value, 4> drawn = philox(elementOfLane(0), width / 4);
    for (int64_t lane = 0; lane < width; ++lane)
      lanes.push_back(width == 4 ? drawn[lane]
                                 : vector::ExtractOp::create(b, drawn[lane % 4], lane / 4));
  } else {
    for (int64_t lane = 0; lane < width; ++lane) {
      Value element = elementOfLane(lane), which = global.remainder(element, 4);
      std::array<Value, 4> drawn = philox(element, 1);
      Value word = drawn[3];
      for (int64_t lower : {2, 1, 0})
        word = arith::SelectOp::create(b, global.isBelow(which, lower + 1), drawn[lower], word);
      lanes.push_back(word);
    }
  }
  Value bits =
      wide ? vector::FromElementsOp::create(b, typeFor(b.getI32Type(), true), lanes) : lanes[0];
  return emitUniform(b, b.getLoc(), bits);
}

std::array<Position, 2> ElementEmitter::pairsAt(const Position &position,
                                                ArrayRef<int64_t> shape) const {
  Position late = position;
  Value &along = late.coordinates[position.wide ? vectorDimension(shape) : shape.size() - 1];
  along = index.add(along, position.wide ? options.width / 2 : 1);
  return {position, late};
}

Value ElementEmitter::shuffle(Value first, Value second, function_ref<int64_t(int64_t)> source) {
  return vector::ShuffleOp::create(b, first, second,
                                   llvm::map_to_vector(llvm::seq(options.width), source));
}

Position ElementEmitter::positionAt(Coordinates coordinates) const {
  return {std::move(coordinates), options.width > 1};
}

Type ElementEmitter::typeFor(Type element, bool wide) const {
  return wide ? VectorType::get(options.width, element) : element;
}

Value ElementEmitter::splat(Value element, bool wide) {
  if (!wide || isa<VectorType>(element.getType()))
    return element;
  return vector::BroadcastOp::create(b, typeFor(element.getType(), true), element);
}

Value ElementEmitter::literal(float value, bool wide) {
  return splat(arith::ConstantOp::create(b, b.getF32FloatAttr(value)), wide);
}

Value ElementEmitter::identityOf(ReduceKind kind, bool wide) {
  return literal(kind == ReduceKind::Sum ? 0 : -INFINITY, wide);
}

Value ElementEmitter::combine(ReduceKind kind, Value a, Value c) {
  if (kind == ReduceKind::Sum)
    return arith::AddFOp::create(b, a, c, arith::FastMathFlags::contract);
  return arith::MaxNumFOp::create(b, a, c);
}

//===-- Memory --===//

Value ElementEmitter::offsetOf(unsigned argument, const Position &position) {
  MemRefType layout = plan.layoutOf(argument);
  return index.linearize(position.coordinates, layout.getShape(),
                         layout.getStridesAndOffset().first);
}

Value ElementEmitter::loadFlat(Value memory, Value offset, bool wide) {
  if (!wide)
    return memref::LoadOp::create(b, memory, index.address(offset));
  auto type = cast<VectorType>(typeFor(typeOf(memory).getElementType(), true));
  auto load = vector::LoadOp::create(b, type, memory, index.address(offset));
  if (options.aligned)
    load.setAlignment(alignmentOf(type));
  return load;
}

void ElementEmitter::storeFlat(Value memory, Value offset, Value element) {
  if (!isa<VectorType>(element.getType())) {
    memref::StoreOp::create(b, element, memory, index.address(offset));
    return;
  }
  auto store = vector::StoreOp::create(b, element, memory, index.address(offset));
  if (options.aligned)
    store.setAlignment(alignmentOf(typeOf(element)));
}

Value ElementEmitter::load(unsigned argument, const Position &position) {
  Value element = loadFlat(arguments[argument], offsetOf(argument, position), position.wide);
  if (!plan.layoutOf(argument).getElementType().isInteger(1))
    return element;
  return arith::TruncIOp::create(b, typeFor(b.getI1Type(), position.wide), element);
}

void ElementEmitter::store(unsigned output, const Position &position, Value element) {
  unsigned argument = plan.argumentOfOutput(output);
  if (plan.layoutOf(argument).getElementType().isInteger(1))
    element = arith::ExtUIOp::create(b, typeFor(b.getI32Type(), position.wide), element);
  storeFlat(arguments[argument], offsetOf(argument, position), element);
}

//===-- Control --===//

SmallVector<Value> ElementEmitter::loop(Value begin, Value end, ValueRange carried, LoopBody body) {
  auto loop = scf::ForOp::create(b, begin, end, index.constant(1), carried,
                                 [](OpBuilder &, Location, Value, ValueRange) {});
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToEnd(loop.getBody());
  llvm::SaveAndRestore outer(emitted);
  scf::YieldOp::create(b, body(loop.getInductionVar(), loop.getRegionIterArgs()));
  return loop.getResults();
}

SmallVector<Value> ElementEmitter::when(Value condition, ValueRange otherwise,
                                        function_ref<SmallVector<Value>()> body) {
  if (!condition)
    return body();
  auto branch = scf::IfOp::create(b, otherwise.getTypes(), condition, true, true);
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToEnd(branch.thenBlock());
  llvm::SaveAndRestore outer(emitted);
  scf::YieldOp::create(b, body());
  b.setInsertionPointToEnd(branch.elseBlock());
  scf::YieldOp::create(b, otherwise);
  return branch.getResults();
}

void ElementEmitter::loop(Value begin, Value end, function_ref<void(Value)> body) {
  loop(begin, end, {},
       [&](Value number, ValueRange) { return body(number), SmallVector<Value>(); });
}

void ElementEmitter::when(Value condition, function_ref<void()> body) {
  when(condition, {}, [&] { return body(), SmallVector<Value>(); });
}

} // namespace lfc::codegen
