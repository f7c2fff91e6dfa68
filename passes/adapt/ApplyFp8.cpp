#include "dialects/graph/Fusion.h"
#include "dialects/graph/GraphBuilder.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_APPLYFP8
#include "passes/Passes.h.inc"

namespace {

//===-- Scales and rounding in primitives, which give the values that `graph.quantize` does --===//

/// An encoding with three bits of fraction. Its largest number is (2 - `shortfall`) x
/// 2^`mostExponent`.
struct Encoding {
  int64_t leastExponent, mostExponent;
  double shortfall;
};
constexpr Encoding e4m3{-6, 8, 0.25}, e4m3fnuz{-7, 7, 0.125};

/// Where an f32's exponent begins, and that of 1.
constexpr int64_t fractionBits = 23, bias = 127;

Tensor reinterpreted(Tensor x, Type element) {
  GraphBuilder &b = x.getBuilder();
  return b(arith::BitcastOp::create(b, typeOf(x).clone(element), x));
}

template <typename Op>
Tensor with(Tensor bits, int64_t number) {
  GraphBuilder &b = bits.getBuilder();
  return b(Op::create(b, bits, bits.filled(number)));
}

Tensor exponentOf(Tensor bits) { return with<arith::ShRUIOp>(bits, fractionBits); }

Tensor powerOfTwo(Tensor exponent) {
  return reinterpreted(with<arith::ShLIOp>(exponent, fractionBits),
                       exponent.getBuilder().getF32Type());
}

/// To the nearest FP8 number, ties to even; `x` is within their range. Their step is an eighth of
/// the power of two below, or of the least normal one. Adding a number with that step rounds to it.
Tensor nearest(Tensor x, Encoding encoding) {
  Tensor bits = reinterpreted(x.apply<math::AbsFOp>(), x.getBuilder().getI32Type());
  Tensor exponent = with<arith::MaxSIOp>(exponentOf(bits), bias + encoding.leastExponent);
  Tensor coarse = powerOfTwo(exponent + (fractionBits - 3)) * 1.5;
  return (x + coarse) - coarse;
}

struct Scale {
  /// For elements whose largest magnitude is `most`. The exponent is rounded up where the fraction
  /// is above that of the largest number. It stays that of a normal number, which makes zeros of an
  /// all-zero block.
  Scale(Tensor most, Encoding encoding) : encoding(encoding) {
    auto shortfall = static_cast<int64_t>(encoding.shortfall * (1 << fractionBits));
    Tensor bits = reinterpreted(most, most.getBuilder().getI32Type());
    Tensor exponent =
        with<arith::MaxSIOp>(exponentOf(bits + (shortfall - 1)) + -encoding.mostExponent, 1);
    factor = powerOfTwo(exponent);
    inverse = powerOfTwo(2 * bias - exponent);
  }

  Encoding encoding;
  Tensor factor, inverse;
};

/// Of a whole tensor.
Scale scaleOf(Tensor x, Encoding encoding) {
  Tensor rows = x.widened().apply<math::AbsFOp>().reduce(ReduceKind::Max, x.rank() - 1);
  return {rows.reduce(ReduceKind::Max, llvm::to_vector(llvm::seq(rows.rank()))), encoding};
}

/// `x` with each element as FP8 holds it under `scale`. Scales are powers of two, so bf16 holds the
/// result exactly.
Tensor roundUnder(Tensor x, const Scale &scale) {
  return (nearest(x.widened() * scale.inverse, scale.encoding) * scale.factor).to(x.element());
}

/// `x` is [matrices, rows, columns], and `block` the sizes of a block along each.
Tensor roundBlocks(Tensor x, const Shape &block, Encoding encoding) {
  for (int64_t dimension : {1, 2})
    if (int64_t size = x.shape()[dimension], left = size % block[dimension];
        left != 0 && left != size) {
      SmallVector<Tensor> parts = x.split(dimension, {size - left, left});
      for (Tensor &part : parts)
        part = roundBlocks(part, block, encoding);
      return concat(parts, dimension);
    }

  Shape cut, among, within;
  for (auto [size, side] : llvm::zip_equal(x.shape(), block)) {
    int64_t inner = std::min(size, side);
    for (auto [length, dimensions] : {std::pair(size / inner, &among), std::pair(inner, &within)})
      if (length > 1) {
        dimensions->push_back(std::ssize(cut));
        cut.push_back(length);
      }
  }
  Tensor blocks = x.reshape(cut);
  Scale scale(blocks.widened().apply<math::AbsFOp>().reduce(ReduceKind::Max, within), encoding);
  scale.factor = scale.factor.broadcast(cut, among);
  scale.inverse = scale.inverse.broadcast(cut, among);
  return roundUnder(blocks, scale).reshape(x.shape());
}

/// `x` is so many `matrices`, with a scale for each block of `rows` x `columns`.
Tensor roundInBlocks(Tensor x, int64_t matrices, int64_t rows, int64_t columns, Encoding encoding) {
  Tensor stack = x.reshape({matrices, rowsOf(x.shape()) / matrices, columnsOf(x.shape())});
  return roundBlocks(stack, {1, rows, columns}, encoding).reshape(x.shape());
}

//===-- Matmuls' operands --===//

/// How a matmul wants one of its operands. It is `transposed` if the sum runs down its columns.
struct Form {
  Scaling scaling;
  bool transposed = false, grouped = false, native = false;

  bool operator==(const Form &) const = default;
};

/// With no scales where the values are rounded bf16.
struct Converted {
  Value values, scales;
};

/// The operands of one pass's matmuls, forward or backward. All forms of a value are made
/// together, where it is computed or else where the first is needed, so that one kernel makes them.
/// None is kept from one pass for the other.
class Operands {
public:
  explicit Operands(Encoding encoding) : encoding(encoding) {}

  void want(OpOperand &operand, Form form) {
    Needs &own = needs[operand.get()];
    if (!own.first)
      own.first = operand.getOwner();
    if (!llvm::is_contained(own.forms, form))
      own.forms.push_back(form);
    uses.emplace_back(&operand, form);
  }

  /// Each matmul's scales are added in the order in which its operands were wanted.
  void convert() {
    for (auto &[value, own] : needs) {
      GraphBuilder b(own.first);
      Operation *source = value.getDefiningOp();
      if (source && isInSamePass(source, own.first) &&
          (isComputing(source) || isa<ConcatOp>(source)))
        b.setInsertionPointAfter(source);
      IRMapping copies;
      Tensor x = b(ownCopyOf(value, b, copies));
      std::optional<Scale> whole;
      for (Form form : own.forms)
        own.results.push_back(convert(x, form, whole));
    }
    for (auto [operand, form] : uses) {
      Needs &own = needs[operand->get()];
      auto [values, scales] = own.results[llvm::find(own.forms, form) - own.forms.begin()];
      operand->set(values);
      if (scales)
        scalesOf[operand->getOwner()].push_back(scales);
    }
    for (auto &[gemm, scales] : scalesOf)
      TypeSwitch<Operation *>(gemm).Case<MatmulOp, GroupedMatmulOp>([&](auto op) {
        op.getScalesMutable().assign(scales);
        op.setTransposeRhs(true);
        if constexpr (std::is_same_v<decltype(op), MatmulOp>)
          op.setTransposeLhs(false);
      });
  }

private:
  struct Needs {
    Operation *first = nullptr;
    SmallVector<Form, 2> forms;
    SmallVector<Converted, 2> results;
  };

  static bool isInSamePass(Operation *source, Operation *user) {
    return phaseOf(source) != Phase::Recompute &&
           (phaseOf(source) == Phase::Forward) == (phaseOf(user) == Phase::Forward);
  }

  /// What is recomputed for a matmul shares its f32 steps with a norm's gradient, whose kernel
  /// sweeps rows and would have to store them. With steps of its own, the tiles read bf16.
  static Value ownCopyOf(Value value, OpBuilder &builder, IRMapping &copies, bool isRoot = true) {
    Operation *op = value.getDefiningOp();
    if (!copies.contains(value) && op && phaseOf(op) == Phase::Recompute &&
        (isFree(op) || op->hasTrait<OpTrait::Elementwise>()) &&
        (isRoot || !isa<arith::TruncFOp>(op))) {
      for (Value operand : op->getOperands())
        ownCopyOf(operand, builder, copies, false);
      builder.clone(*op, copies);
    }
    return copies.lookupOrDefault(value);
  }

  Converted convert(Tensor x, Form form, std::optional<Scale> &whole) const {
    if (form.scaling == Scaling::Tensor) {
      if (!whole)
        whole = scaleOf(x, encoding);
      if (!form.native)
        return {roundUnder(x, *whole)};
      return {quantize(x.widened() * whole->inverse, form).values, whole->factor};
    }
    if (form.native)
      return quantize(x, form);
    bool squares = form.scaling == Scaling::Squares;
    return {roundInBlocks(x, squares && form.grouped ? x.shape().front() : 1,
                          squares || form.transposed ? scaleBlock : 1,
                          squares || !form.transposed ? scaleBlock : 1, encoding)};
  }

  /// No fusion reaches across a concatenation, so its parts are quantized where they are computed.
  static bool takesParts(ConcatOp whole, Form form) {
    return form.scaling == Scaling::Lines && !form.grouped &&
           whole.getDimension() + 1 == whole.getType().getRank() &&
           llvm::all_of(whole.getParts(), [](Value part) {
             return isComputing(part.getDefiningOp()) && columnsOf(shapeOf(part)) % scaleBlock == 0;
           });
  }

  static Converted quantize(Tensor x, Form form) {
    GraphBuilder &b = x.getBuilder();
    auto whole = x.getDefiningOp<ConcatOp>();
    if (!whole || !takesParts(whole, form)) {
      auto op = QuantizeOp::create(b, x, form.scaling, form.transposed, form.grouped);
      return {op.getValues(), op.getScales()};
    }
    SmallVector<Tensor> values, scales;
    for (Value part : whole.getParts()) {
      Converted own = quantize(b(part), form);
      values.push_back(b(own.values));
      scales.push_back(b(own.scales));
    }
    return {concat(values, form.transposed ? 0 : x.rank() - 1),
            concat(scales, form.transposed ? 1 : 0)};
  }

  Encoding encoding;
  llvm::MapVector<Value, Needs> needs;
  SmallVector<std::pair<OpOperand *, Form>> uses;
  llvm::MapVector<Operation *, SmallVector<Value, 2>> scalesOf;
};

struct ApplyFp8 : impl::ApplyFp8Base<ApplyFp8> {
  using Base::Base;

  void runOnOperation() override {
    if (scaling.empty())
      return markAllAnalysesPreserved();
    for (auto task : getOperation().getOps<func::FuncOp>())
      for (Block *block : blocksOf(task)) {
        Operands forward(encoding == "e4m3fnuz" ? e4m3fnuz : e4m3), backward = forward;
        for (Operation &op : *block)
          TypeSwitch<Operation *>(&op).Case<MatmulOp, GroupedMatmulOp>([&](auto gemm) {
            if (layerOf(gemm) && typeOf(gemm.getLhs()).getElementType().isBF16())
              plan(gemm, phaseOf(gemm) == Phase::Forward ? forward : backward);
          });
        forward.convert();
        backward.convert();
        eraseUnused(*block);
      }
  }

  void note(const Twine &sentence) { exec::noteFallback(getOperation(), sentence); }

  /// Whether the target multiplies FP8 itself, with a note if not.
  bool isNative(bool inBlocks) {
    if (!tensors)
      note("the target has no FP8 matmuls, so their operands are rounded to FP8 and multiplied in "
           "higher precision, which is slower than precision=bf16");
    else if (inBlocks && !blocks)
      note("the target has no FP8 matmuls with a scale for each block, so those are rounded to FP8 "
           "and multiplied in bf16, which is slower than precision=bf16; fp8.scaling=tensor avoids "
           "that, but for experts");
    return inBlocks ? blocks : tensors;
  }

  /// A linear layer's three matmuls have the same three sizes, so all are FP8 or none.
  void plan(MatmulOp op, Operands &operands) {
    for (Value operand : {op.getLhs(), op.getRhs()})
      for (int64_t size : {rowsOf(shapeOf(operand)), columnsOf(shapeOf(operand))})
        if (size % fp8Multiple != 0)
          return note("matmuls with a size of " + Twine(size) + " on a rank stay in bf16: FP8 " +
                      "takes multiples of " + Twine(fp8Multiple));
    bool inBlocks = scaling != "tensor", native = isNative(inBlocks);
    Scaling lhs = inBlocks ? Scaling::Lines : Scaling::Tensor;
    // Only a weight's gradient transposes its first operand, and only it has no weight.
    Scaling rhs = inBlocks && !op.getTransposeLhs() ? Scaling::Squares : lhs;
    operands.want(op.getLhsMutable(), {lhs, op.getTransposeLhs(), false, native});
    operands.want(op.getRhsMutable(), {rhs, !op.getTransposeRhs(), false, native});
    if (native)
      op.setScaling(rhs);
  }

  /// Experts always have blocks: one scale would follow rows that no expert has, which are
  /// undefined. Their weights' gradients stay bf16, since an expert's rows do not end where a block
  /// does.
  void plan(GroupedMatmulOp op, Operands &operands) {
    if (op.getSumsRows())
      return;
    bool native = isNative(/*inBlocks=*/true);
    for (int64_t size : {columnsOf(shapeOf(op.getLhs())), columnsOf(shapeOf(op))})
      if (native && size % scaleBlock != 0) {
        note("a rank's hidden size or expert width comes to " + Twine(size) + ", no multiple of " +
             Twine(scaleBlock) +
             ", so the experts' operands are rounded to FP8 and multiplied in bf16");
        native = false;
      }
    operands.want(op.getLhsMutable(), {Scaling::Lines, false, true, native});
    operands.want(op.getRhsMutable(), {Scaling::Squares, !op.getTransposeRhs(), true, native});
  }
};

} // namespace
} // namespace lfc::passes
