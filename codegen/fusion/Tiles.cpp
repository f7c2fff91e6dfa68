// Each thread keeps a patch of 8 x 8 elements in registers, which it can store as rows or as
// columns. Only maxima pass between threads, through shared memory. Registers hold the patches of
// two values; that of a third waits in shared memory for its turn.

#include "codegen/fusion/GpuFusion.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::codegen {
namespace {

constexpr int64_t side = 8, patchesAlong = scaleBlock / side;
/// Between the maxima of neighbouring patches, so that they fall into different banks.
constexpr int64_t sharedStride = scaleBlock + 4;
constexpr size_t inRegisters = 2;
static_assert(patchesAlong * patchesAlong == Tiling::threads);

using Values = SmallVector<Value>;
using Patch = SmallVector<Values, side>;

/// One of a matrix's two directions.
struct Axis {
  Value start; ///< the tile's first index
  Value end;   ///< null if no tile reaches past it
  Value tile;  ///< which, along it
  Value patch; ///< which, in the tile
  Value first; ///< the patch's first index
};

/// What is quantized, and how.
using Forms = llvm::MapVector<Value, SmallVector<QuantizeOp, 2>>;

Forms formsIn(Block &body) {
  Forms forms;
  for (auto op : body.getOps<QuantizeOp>())
    forms[op.getInput()].push_back(op);
  return forms;
}

auto waitingAmong(const Forms &forms) {
  return forms.getArrayRef().drop_front(std::min(forms.size(), inRegisters));
}

/// Of a value that waits. What needs no scale is FP8 already, but for its type.
Type typeAside(Value input, ArrayRef<QuantizeOp> forms) {
  bool needsScales = llvm::any_of(forms, [](QuantizeOp op) { return op.getScales(); });
  return needsScales ? elementOf(input) : Float8E4M3FNType::get(input.getContext());
}

class TileEmitter {
public:
  TileEmitter(ElementEmitter &emitter, const TileSite &site)
      : e(emitter), b(e.b), index(e.index), site(site), thread(site.thread) {
    // 32 neighbouring threads are 4 x 8 patches, so that rows and columns both fill whole sectors.
    Coordinates own = index.delinearize(thread, {4, 2, 4, 8});
    down = axisOf(Tiling(e.plan).rows, site.row, index.add(index.multiply(own[0], 4), own[2]));
    across = axisOf(e.plan.columns(), site.column, index.add(index.multiply(own[1], 8), own[3]));
    if (site.rowEnd)
      down.end = site.rowEnd;
  }

  void emit() {
    Forms forms = formsIn(e.plan.getBody());
    // Row by row, so that only what is quantized stays in registers.
    for (int64_t line = 0; line < side; ++line) {
      placeRow(line);
      for (const Position &position : positions[line]) {
        for (Value input : forms.keys())
          e.emit(input, position);
        for (Value result : e.plan.getResults())
          if (e.plan.spansDomain(result))
            storeIf(isInside(down, line, across), result, position, e.emit(result, position));
      }
      for (auto &[input, own] : waitingAmong(forms))
        putAside(input, line, typeAside(input, own));
    }
    // One value's forms follow each other, so that only one patch is widened at a time.
    for (auto &[input, own] : forms)
      for (QuantizeOp op : own)
        quantize(op);
  }

private:
  Axis axisOf(int64_t length, Value start, Value patch) const {
    return {start, length % scaleBlock != 0 ? index.constant(length) : nullptr,
            index.divide(start, scaleBlock), patch, index.add(start, index.multiply(patch, side))};
  }

  /// Moves a run of so many elements back inside, if it is not.
  Value clamped(const Axis &axis, Value first, int64_t count) const {
    if (!axis.end)
      return first;
    return arith::MinUIOp::create(b, first,
                                  arith::SubIOp::create(b, axis.end, index.constant(count)));
  }

  /// Past an edge, the last row or columns are read again, which changes no maximum.
  void placeRow(int64_t line) {
    Value row = clamped(down, index.add(down.first, line), 1);
    Value column = clamped(across, across.first, side);
    Coordinates at =
        index.delinearize(index.add(index.multiply(site.matrix, Tiling(e.plan).rows), row),
                          ArrayRef(e.plan.getDomain().shape).drop_back());
    at.emplace_back();
    for (int64_t lane = 0; lane < side; lane += e.options.width) {
      at.back() = index.add(column, lane);
      positions[line].push_back(e.positionAt(at));
      if (site.supply)
        site.supply(positions[line].back(), row, at.back());
    }
  }

  /// Null where it always is.
  Value isInside(const Axis &axis, Value place) const {
    return axis.end ? arith::CmpIOp::create(b, arith::CmpIPredicate::ult, place, axis.end)
                    : Value();
  }

  /// Likewise. Along a line, a patch is wholly inside or outside.
  Value isInside(const Axis &lines, int64_t line, const Axis &along) const {
    Value first = isInside(lines, index.add(lines.first, line));
    Value second = isInside(along, along.first);
    return first && second ? arith::AndIOp::create(b, first, second) : first ? first : second;
  }

  void storeIf(Value condition, Value result, const Position &position, Value element) {
    ValueRange results = e.plan.getResults();
    if (auto output = llvm::find(results, result); output != results.end())
      e.when(condition, [&] { e.store(output - results.begin(), position, element); });
  }

  /// A row of the patch, in f32.
  Values rowOf(Value input, int64_t row) {
    return llvm::map_to_vector(llvm::seq(side), [&](int64_t column) {
      Value element = e.emit(input, positions[row][column / e.options.width]);
      if (e.options.width > 1)
        element = vector::ExtractOp::create(b, element, column % e.options.width);
      return element.getType().isF32() ? element
                                       : arith::ExtFOp::create(b, b.getF32Type(), element);
    });
  }

  /// Neighbouring threads' rows are neighbours.
  Value placeAside(int64_t row) const {
    return index.multiply(index.add(thread, row * Tiling::threads), side);
  }

  void putAside(Value input, int64_t row, Type element) {
    Value &memory = aside[input];
    if (!memory)
      memory = site.allocate(scaleBlock * scaleBlock, element);
    Value all = vectorOf(rowOf(input, row));
    if (!element.isF32())
      all = arith::TruncFOp::create(b, VectorType::get(side, element), all);
    e.storeFlat(memory, placeAside(row), all);
  }

  Values rowAside(Value memory, int64_t row) {
    auto type = VectorType::get(side, typeOf(memory).getElementType());
    auto load = vector::LoadOp::create(b, type, memory, index.address(placeAside(row)));
    load.setAlignment(std::min<int64_t>(16, side * elementBytes(type)));
    Value all = load;
    if (!type.getElementType().isF32())
      all = arith::ExtFOp::create(b, type.clone(b.getF32Type()), all);
    return llvm::map_to_vector(llvm::seq(side), [&](int64_t column) -> Value {
      return vector::ExtractOp::create(b, all, column);
    });
  }

  /// In f32, by the lines of the result.
  Patch patchOf(QuantizeOp op) {
    Patch patch(side, Values(side));
    Value memory = aside.lookup(op.getInput());
    for (int64_t row = 0; row < side; ++row) {
      Values elements = memory ? rowAside(memory, row) : rowOf(op.getInput(), row);
      for (auto [column, element] : llvm::enumerate(elements))
        (op.getTransposed() ? patch[column][row] : patch[row][column]) = element;
    }
    return patch;
  }

  Value largestOf(ArrayRef<Value> values) {
    Value most = values.front();
    for (Value value : values.drop_front())
      most = e.combine(ReduceKind::Max, most, value);
    return most;
  }

  Value largestIn(Value memory, Value first, int64_t stride) {
    return largestOf(llvm::map_to_vector(llvm::seq(patchesAlong), [&](int64_t patch) {
      return e.loadFlat(memory, index.add(first, patch * stride), false);
    }));
  }

  Value vectorOf(ArrayRef<Value> lanes) {
    return vector::FromElementsOp::create(b, VectorType::get(side, b.getF32Type()), lanes);
  }

  /// The scale or its inverse, as passes/adapt/Fp8Scales.cpp has them.
  Value scaleFor(Value most, bool inverse) {
    IndexMath words(b, b.getI32Type());
    Value bits = words.add(arith::BitcastOp::create(b, b.getI32Type(), most), (1 << 21) - 1);
    Value exponent =
        arith::MaxSIOp::create(b, words.add(words.divide(bits, 1 << 23), -8), words.constant(1));
    if (inverse)
      exponent = arith::SubIOp::create(b, words.constant(254), exponent);
    return arith::BitcastOp::create(b, b.getF32Type(), words.multiply(exponent, 1 << 23));
  }

  /// Stores the scales, and returns the inverse for each of the patch's lines. Each of the two
  /// arrays is written only after a barrier that follows its last read.
  Values shareScales(QuantizeOp op, const Patch &patch, const Axis &lines, const Axis &along) {
    bool isSquare = op.getScaling() == Scaling::Squares;
    if (!partial) {
      partial = site.allocate(patchesAlong * sharedStride, b.getF32Type());
      whole = site.allocate(scaleBlock, b.getF32Type());
    }
    Values most = llvm::map_to_vector(patch, [&](const Values &line) {
      return largestOf(llvm::map_to_vector(
          line, [&](Value element) -> Value { return math::AbsFOp::create(b, element); }));
    });
    // For a square, all of a patch's lines count as one.
    Value place = index.multiply(lines.patch, isSquare ? 1 : side);
    e.storeFlat(partial, index.add(index.multiply(along.patch, sharedStride), place),
                isSquare ? largestOf(most) : vectorOf(most));
    gpu::BarrierOp::create(b);
    e.when(index.isBelow(thread, isSquare ? patchesAlong : scaleBlock), [&] {
      Value largest = largestIn(partial, thread, sharedStride);
      e.storeFlat(whole, thread, largest);
      Value line = index.add(lines.start, thread);
      if (!isSquare)
        storeIf(isInside(lines, line), op.getScales(),
                {op.getGrouped() ? Coordinates{line, along.tile} : Coordinates{along.tile, line}},
                scaleFor(largest, false));
    });
    gpu::BarrierOp::create(b);

    if (!isSquare)
      return llvm::map_to_vector(llvm::seq(side), [&](int64_t line) {
        return scaleFor(e.loadFlat(whole, index.add(place, line), false), true);
      });
    Value largest = largestIn(whole, index.constant(0), 1);
    storeIf(index.isBelow(thread, 1), op.getScales(), inMatrix(op, lines.tile, along.tile),
            scaleFor(largest, false));
    return Values(side, scaleFor(largest, true));
  }

  Position inMatrix(QuantizeOp op, Value row, Value column) const {
    bool isStack = op.getGrouped() && op.getScaling() == Scaling::Squares;
    return {isStack ? Coordinates{site.matrix, row, column} : Coordinates{row, column}};
  }

  void quantize(QuantizeOp op) {
    const Axis &lines = op.getTransposed() ? across : down;
    const Axis &along = op.getTransposed() ? down : across;
    Patch patch = patchOf(op);
    Values inverses;
    if (op.getScales())
      inverses = shareScales(op, patch, lines, along);
    auto narrow = VectorType::get(side, op.getValues().getType().getElementType());
    for (int64_t line = 0; line < side; ++line) {
      if (op.getScales())
        for (Value &element : patch[line])
          element = arith::MulFOp::create(b, element, inverses[line]);
      storeIf(isInside(lines, line, along), op.getValues(),
              op.getTransposed() ? inMatrix(op, index.add(lines.first, line), along.first)
                                 : positions[line].front(),
              arith::TruncFOp::create(b, narrow, vectorOf(patch[line])));
    }
  }

  ElementEmitter &e;
  ImplicitLocOpBuilder &b;
  const IndexMath &index;
  const TileSite &site;
  Value thread;
  Axis down{}, across{};
  /// Of the vectors in each row of the patch.
  std::array<SmallVector<Position, 1>, side> positions;
  Value partial, whole; ///< in shared memory: the maxima of each patch's lines, and of the tile's
  /// Likewise, the patches that wait.
  DenseMap<Value, Value> aside;
};

} // namespace

int64_t Tiling::sharedBytes(exec::KernelOp kernel) {
  int64_t bytes = (patchesAlong * sharedStride + scaleBlock) * sizeof(float);
  Forms forms = formsIn(kernel.getBody().front());
  for (auto &[input, own] : waitingAmong(forms))
    bytes += scaleBlock * scaleBlock * typeAside(input, own).getIntOrFloatBitWidth() / 8;
  return bytes;
}

void emitTile(ElementEmitter &emitter, const TileSite &site) { TileEmitter(emitter, site).emit(); }

} // namespace lfc::codegen
