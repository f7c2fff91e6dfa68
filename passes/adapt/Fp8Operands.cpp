#include "passes/adapt/Fp8Operands.h"

#include "dialects/graph/Fusion.h"

#include "mlir/IR/IRMapping.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include <map>

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {
namespace {

bool isForward(Operation *op) { return phaseOf(op) == Phase::Forward; }

/// A second copy of the f32 steps between some rounded values and what lies in memory. A norm's
/// steps also serve a kernel that sweeps rows, which would have to store them for one that sweeps
/// tiles. With steps of their own, the tiles read bf16.
class OwnSteps {
public:
  OwnSteps(GraphBuilder &builder, Operation *user) : b(builder), user(user) {}

  Value copyOf(Value value, bool isRoot = true) {
    if (copies.contains(value))
      return copies.lookup(value);
    Operation *op = value.getDefiningOp();
    auto broadcast = dyn_cast_if_present<BroadcastOp>(op);
    if (broadcast && sizeOf(broadcast.getInput()) < sizeOf(value)) {
      readsRowValues |= !broadcast.getDimensions().empty() &&
                        broadcast.getDimensions().back() + 1 < broadcast.getType().getRank();
      return value;
    }
    if (Value source = sourceOf(value);
        source && liesInMemory(value) && !isStep(source.getDefiningOp(), isRoot)) {
      stored.insert(value);
      return value;
    }
    if (op->getNumOperands() == 0 || isa<RandomOp>(op))
      return value;
    for (Value operand : op->getOperands())
      copyOf(operand, false);
    b.clone(*op, copies);
    return copies.lookup(value);
  }

  int64_t bytesRead() const {
    int64_t bytes = 0;
    for (Value value : stored)
      bytes += sizeOf(value) * elementBytes(typeOf(value));
    return bytes;
  }
  /// Whether they follow a row reduction, such as a norm's.
  bool followsRows() const { return readsRowValues; }

  static int64_t sizeOf(Value value) { return typeOf(value).getNumElements(); }

private:
  bool isStep(Operation *op, bool isRoot) const {
    return op && op->getBlock() == user->getBlock() && isForward(op) == isForward(user) &&
           (op->hasTrait<OpTrait::Elementwise>() || isa<RandomAtOp>(op)) &&
           (isRoot || !isa<arith::TruncFOp>(op));
  }

  GraphBuilder &b;
  Operation *user;
  IRMapping copies;
  DenseSet<Value> stored;
  bool readsRowValues = false;
};

/// The tensors that kernels store, of which `x` is made by concatenation.
SmallVector<Tensor> piecesOf(Tensor x) {
  SmallVector<Tensor> pieces;
  for (SmallVector<Value> open = {x}; !open.empty();) {
    Value value = open.pop_back_val(), inner = value;
    while (auto reshape = inner.getDefiningOp<ReshapeOp>())
      inner = reshape.getInput();
    auto whole = inner.getDefiningOp<ConcatOp>();
    if (whole && !interleaves(whole))
      llvm::append_range(open, llvm::reverse(whole.getParts()));
    else if (whole || (value == x && !isComputing(inner.getDefiningOp())))
      pieces.push_back(x.getBuilder()(value)); // which has the longer rows
    else
      pieces.push_back(x.getBuilder()(inner));
  }
  return pieces;
}

/// Each element's factor, from those of the `grouped` lines of a tensor of this shape.
Tensor spreadOverLines(Tensor factors, ArrayRef<int64_t> shape) {
  Shape padded(shape);
  padded.back() = factors.shape().back() * scaleBlock;
  return withoutPadding(factors.alongRows(scaleBlock).reshape(padded), std::ssize(shape) - 1,
                        shape.back());
}

} // namespace

TensorScales::TensorScales(Block &block) {
  // Names, types and attributes are all uniqued.
  std::map<SmallVector<const void *>, Operation *> firsts;
  for (Operation &op : block) {
    if (op.getNumRegions() > 0 || !isMemoryEffectFree(&op))
      continue;
    SmallVector<const void *> key = {op.getName().getAsOpaquePointer(),
                                     op.getPropertiesAsAttribute().getAsOpaquePointer()};
    for (Value operand : op.getOperands())
      key.push_back(originalOf(operand).getAsOpaquePointer());
    for (Type type : op.getResultTypes())
      key.push_back(type.getAsOpaquePointer());
    Operation *first = firsts.try_emplace(key, &op).first->second;
    for (auto [result, original] : llvm::zip_equal(op.getResults(), first->getResults()))
      originals[result] = original;
  }
}

std::optional<Fp8Scale> TensorScales::find(Value value) const {
  auto found = scales.find(originalOf(value));
  return found == scales.end() ? std::nullopt : std::optional(found->second);
}

/// Of one value, into all of its forms.
class Fp8Operands::Conversion {
public:
  Conversion(Fp8Operands &all, Value value, const Needs &needs)
      : all(all), value(value), needs(needs), b(needs.first), steps(b, needs.first) {
    Operation *source = value.getDefiningOp();
    if (isFresh(source) && (isComputing(source) || isa<ConcatOp>(source)))
      b.setInsertionPointAfter(source);

    // No fusion reaches across a concatenation, so its parts are quantized where they are computed.
    bool native = llvm::all_of(needs.forms, [](Fp8Form form) { return form.native; });
    auto whole = value.getDefiningOp<ConcatOp>();
    bool takesParts =
        whole && native && whole.getDimension() + 1 == whole.getType().getRank() &&
        llvm::none_of(needs.forms, [](Fp8Form form) { return form.grouped; }) &&
        llvm::all_of(whole.getParts(), [](Value part) {
          return isComputing(part.getDefiningOp()) && columnsOf(shapeOf(part)) % scaleBlock == 0;
        });
    // What has other users is stored for them, and is best read from there.
    bool isAlone = native && llvm::all_of(value.getUses(), [&](OpOperand &use) {
                     return needs.uses.contains(&use);
                   });
    bool copies = isAlone || (source && phaseOf(source) == Phase::Recompute);
    for (Value part : takesParts ? SmallVector<Value>(whole.getParts()) : SmallVector{value})
      parts.push_back(b(copies ? steps.copyOf(part) : part));
  }

  Fp8Operand into(Fp8Form form) {
    bool isWhole = form.scaling == Scaling::Tensor, squares = form.scaling == Scaling::Squares;
    if (isWhole && !scale)
      findScale(form.native);
    if (Tensor x = parts.front(); !form.native)
      return {isWhole ? roundUnder(x, *scale, all.encoding)
                      : roundInBlocks(x, squares && form.grouped ? x.shape().front() : 1,
                                      squares || form.transposed ? scaleBlock : 1,
                                      squares || !form.transposed ? scaleBlock : 1, all.encoding)};

    SmallVector<Tensor> values, factors;
    for (Tensor part : isWhole ? scaled : parts) {
      auto op = QuantizeOp::create(b, part, form.scaling, form.transposed, form.grouped);
      values.push_back(b(op.getValues()));
      factors.push_back(b(op.getScales()));
    }
    Tensor joined = concat(values, form.transposed ? 0 : values.front().rank() - 1);
    return {joined, isWhole ? scale->factor : concat(factors, form.transposed ? 1 : 0)};
  }

private:
  /// Whether this pass computes it for the first time.
  bool isFresh(Operation *op) const {
    return op && phaseOf(op) != Phase::Recompute && isForward(op) == isForward(needs.first);
  }

  /// Sets `scale`, and for a native form `scaled`.
  void findScale(bool native) {
    scale = isForward(needs.first) ? std::nullopt : all.scales.find(value);
    if (!scale && native && !steps.followsRows() && steps.bytesRead() > 2 * OwnSteps::sizeOf(value))
      quantizeInLinesFirst();
    if (!scale)
      scale = amaxScale();
    if (isForward(needs.first) && !needs.trained)
      all.scales.keep(value, *scale);
    if (native && scaled.empty())
      for (Tensor part : parts)
        scaled.push_back(part.widened() * b(scale->inverse));
  }

  Fp8Scale amaxScale() {
    OpBuilder::InsertionGuard guard(b);
    if (auto boundary = value.getDefiningOp<BoundaryOp>(); isFresh(boundary))
      b.setInsertionPointAfter(boundary); // beside the kernel that makes the residual stream
    return scaleOfAll(piecesOf(b(value)), all.encoding);
  }

  /// For a value, such as SwiGLU's, whose sources cost more to read twice than FP8 does to write
  /// and read. Scales are powers of two, so to move an element from its line's scale to the largest
  /// changes only its exponent. It is rounded again only if that makes it subnormal.
  void quantizeInLinesFirst() {
    auto lines = llvm::map_to_vector(parts, [&](Tensor part) {
      return QuantizeOp::create(b, part, Scaling::Lines, /*transposed=*/false, /*grouped=*/true);
    });
    scale =
        largestScale(llvm::map_to_vector(lines, [&](QuantizeOp op) { return b(op.getScales()); }));
    for (QuantizeOp op : lines) {
      Tensor values = b(op.getValues()).widened();
      scaled.push_back(values *
                       (spreadOverLines(b(op.getScales()), values.shape()) * b(scale->inverse)));
    }
  }

  Fp8Operands &all;
  Value value;
  const Needs &needs;
  GraphBuilder b;
  OwnSteps steps;
  /// Side by side, they are the value; and the value under its one `scale`.
  SmallVector<Tensor> parts, scaled;
  std::optional<Fp8Scale> scale;
};

void Fp8Operands::want(OpOperand &use, Fp8Form form, bool trained) {
  Needs &own = needs[use.get()];
  if (!own.first)
    own.first = use.getOwner();
  own.uses.insert(&use);
  own.trained = trained;
  if (!llvm::is_contained(own.forms, form))
    own.forms.push_back(form);
}

void Fp8Operands::convert() {
  for (auto &[value, own] : needs) {
    Conversion conversion(*this, value, own);
    for (Fp8Form form : own.forms)
      own.results.push_back(conversion.into(form));
  }
}

Fp8Operand Fp8Operands::get(Value value, Fp8Form form) const {
  const Needs &own = needs.find(value)->second;
  return own.results[llvm::find(own.forms, form) - own.forms.begin()];
}

} // namespace lfc::passes
