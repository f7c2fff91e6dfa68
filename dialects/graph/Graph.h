#pragma once

#include "dialects/graph/Rules.h"

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/SymbolTable.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include "dialects/graph/GraphDialect.h.inc"
#include "dialects/graph/GraphEnums.h.inc"
#define GET_ATTRDEF_CLASSES
#include "dialects/graph/GraphAttrs.h.inc"
#define GET_OP_CLASSES
#include "dialects/graph/GraphOps.h.inc"

namespace lfc::graph {

using Shape = llvm::SmallVector<int64_t, 4>;

/// The length in i32 words of a `random` input.
constexpr int64_t randomStateWords = 8;
/// And that of an attention's `origin`.
constexpr int64_t originWords = 4;
/// A token's entry in an attention's `spans` has one of these two lengths.
constexpr int64_t spanWords = 2, longSpanWords = 5;

inline mlir::ShapedType typeOf(mlir::Value value) {
  return mlir::cast<mlir::ShapedType>(value.getType());
}
inline mlir::Type elementOf(mlir::Value value) { return typeOf(value).getElementType(); }
inline llvm::ArrayRef<int64_t> shapeOf(mlir::Value value) { return typeOf(value).getShape(); }

/// Whether it is of f32, i32 or i1, with static sizes above 0.
bool isModelTensor(mlir::Type type);

/// In memory an i1 takes a whole word.
inline int64_t elementBytes(mlir::ShapedType type) {
  unsigned bits = type.getElementTypeBitWidth();
  return bits == 1 ? 4 : bits / 8;
}

/// The side of a square of FP8 elements that share a scale, and the length of a line.
constexpr int64_t scaleBlock = 128;
/// Libraries take FP8 matrices whose rows are multiples of so many elements.
constexpr int64_t fp8Multiple = 16;

/// An i32 holds this many 4-bit codes.
constexpr int64_t nf4PerWord = 8;
inline bool hasFourBits(StorageKind kind) {
  return kind == StorageKind::Nf4 || kind == StorageKind::Mxfp4;
}

inline bool isFp8(mlir::Value value) { return mlir::isa<mlir::Float8E4M3FNType>(elementOf(value)); }

/// The shape of the scales of FP8 `values`.
Shape scalesShape(llvm::ArrayRef<int64_t> values, Scaling scaling, bool grouped);

/// A shape read as a matrix: the last dimension is its columns, and all others its rows.
inline int64_t columnsOf(llvm::ArrayRef<int64_t> shape) { return shape.empty() ? 1 : shape.back(); }
inline int64_t rowsOf(llvm::ArrayRef<int64_t> shape) {
  return mlir::ShapedType::getNumElements(shape) / columnsOf(shape);
}

/// The product of the dimensions before one.
inline int64_t rowsBefore(llvm::ArrayRef<int64_t> shape, int64_t dimension) {
  return mlir::ShapedType::getNumElements(shape.take_front(dimension));
}

Shape otherDimensions(llvm::ArrayRef<int64_t> dimensions, int64_t rank);

enum class Phase { Forward, Recompute, InputGradient, WeightGradient };

Phase phaseOf(mlir::Operation *op);
void setPhase(mlir::Operation *op, Phase phase);
std::optional<int64_t> layerOf(mlir::Operation *op);
void setLayer(mlir::Operation *op, std::optional<int64_t> layer);

/// Null where the op must compute all its rows.
ExtentAttr extentOf(mlir::Operation *op);
void setExtent(mlir::Operation *op, ExtentAttr extent);
/// Whether both span the same part of one count, and `outer` in runs that are no finer.
bool covers(ExtentAttr outer, ExtentAttr inner);
constexpr llvm::StringLiteral batchKey = "graph.batch";
/// Whether the op is a task that generates, or lies in one.
bool generates(mlir::Operation *op);
/// On a module: a cached sequence of more tokens than this cannot be wound back, as a state or a
/// ring has forgotten some. Absent for no bound.
constexpr llvm::StringLiteral rewindLimitKey = "graph.rewind_limit";

/// How many of `length` tokens that lie end to end one sequence can have.
inline int64_t longestSequence(AttentionAttr settings, int64_t length) {
  return settings.getLongest() > 0 ? std::min(settings.getLongest(), length) : length;
}

// The cost model's formulas, for tensors and for views of memory alike.

/// A matmul, or a batch of them. Of a grouped one's `lhs`, only `rows` may be filled.
Cost matmulCost(mlir::Value lhs, mlir::Value result, std::optional<int64_t> rows = std::nullopt);
/// The two matmuls of an attention, over the keys that its mask and window let a query see.
Cost attentionCost(mlir::Value query, mlir::Value key, mlir::Value output, AttentionAttr settings);
/// The four of its gradient, which makes the scores again too.
inline Cost attentionGradCost(Cost forward) { return {2 * forward.flops, forward.flops / 2}; }

/// Of a parameter or a group.
template <typename Op>
Optimizer optimizerOf(Op op) {
  return op.getTrainingAttr() ? op.getTrainingAttr().getOptimizer() : Optimizer::AdamW;
}

template <typename Op>
StorageKind storageKindOf(Op op) {
  return op.getTrainingAttr() ? op.getTrainingAttr().getStorageKind() : StorageKind::Masters;
}

constexpr llvm::StringLiteral teacherOwner = "teacher", referenceOwner = "reference";

/// The other model that a parameter or a group belongs to; empty for the trained one. Its tensors
/// are named OWNER/NAME.
template <typename Op>
llvm::StringRef ownerOf(Op op) {
  return storageKindOf(op) == StorageKind::Base && op.getTrainingAttr().getColor()
             ? op.getTrainingAttr().getColor().getValue()
             : "";
}
TrainingAttr frozenFor(mlir::MLIRContext *context, llvm::StringRef owner);

/// The arguments of a loss head's body, by their numbers, and their types.
struct LossArgument {
  enum : uint8_t { Logits, Lse, Target, LogProb, TeacherLogits };
};
llvm::SmallVector<mlir::Type> lossArgumentTypes(mlir::MLIRContext *context, int64_t vocabulary,
                                                bool hasTeacher);

/// The operand whose memory a result takes over, or null.
mlir::OpOperand *initOf(mlir::Value result);
bool isInit(mlir::OpOperand &operand);

/// Checks the operands of an attention, whether tensors or views of memory.
mlir::LogicalResult verifyAttention(mlir::Operation *op, mlir::Value query, mlir::Value key,
                                    mlir::Value value, mlir::Value output, mlir::Value lse,
                                    mlir::Value random, mlir::Value origin, mlir::Value spans,
                                    AttentionAttr settings);

template <typename Op>
mlir::LogicalResult verifyAttention(Op op) {
  return verifyAttention(op, op.getQuery(), op.getKey(), op.getValue(), op.getOutput(), op.getLse(),
                         op.getRandom(), op.getOrigin(), op.getSpans(), op.getSettings());
}

/// Checks the operands of a matmul, whether tensors or views of memory. `bias` may be null.
mlir::LogicalResult verifyMatmul(mlir::Operation *op, mlir::Value lhs, bool transposeLhs,
                                 mlir::Value rhs, bool transposeRhs, mlir::Value bias,
                                 mlir::Value result);

/// And those of a batch of matmuls. `addend` may be null.
mlir::LogicalResult verifyBatchMatmul(mlir::Operation *op, mlir::Value lhs, bool transposeLhs,
                                      mlir::Value rhs, bool transposeRhs, mlir::Value addend,
                                      mlir::Value result, bool symmetric);

/// Checks the operands of a grouped matmul, whether tensors or views of memory.
mlir::LogicalResult verifyGroupedMatmul(mlir::Operation *op, mlir::Value lhs, mlir::Value rhs,
                                        mlir::Value offsets, mlir::Value result, bool transposeRhs,
                                        bool sumsRows);

/// Checks that a matmul has scales just if its operands are FP8, and that they suit those.
mlir::LogicalResult verifyScales(mlir::Operation *op, mlir::Value lhs, mlir::Value rhs,
                                 mlir::ValueRange scales, Scaling scaling, bool grouped,
                                 bool contractsColumns);

/// The type that a matmul of such operands has, unless that is f32.
mlir::Type narrowResultOf(mlir::Value operand);

/// Checks a dispatch's ids and results, likewise.
mlir::LogicalResult verifyDispatch(mlir::Operation *op, mlir::Value ids, mlir::ValueRange results);

/// Checks that any `positions` are those of `tokens`.
mlir::LogicalResult verifyPositions(mlir::Operation *op, mlir::Value positions, mlir::Value tokens);

/// What a scan and its gradient both take, whether tensors or views of memory.
struct ScanOperands {
  template <typename Op>
  static ScanOperands of(Op op) {
    ScanOperands scan{op.getQuery(),  op.getKey(),       op.getValue(), op.getLogDecay(),
                      op.getScales(), op.getPositions(), op.getCount(), op.getChunk()};
    if constexpr (requires { op.getDelta(); })
      scan.isDelta = op.getDelta();
    return scan;
  }

  mlir::Value query, key, value, logDecay;
  mlir::ValueRange scales;
  mlir::Value positions, count; ///< may be null
  int64_t chunk;
  bool isDelta = false; ///< whether it is a delta rule, whose one scale is beta
};

mlir::LogicalResult verifyScan(mlir::Operation *op, const ScanOperands &scan);
Cost scanCost(const ScanOperands &scan);
Cost scanGradCost(const ScanOperands &scan);

/// Checks that each of `results` has the shape and element type of its one of `operands`.
mlir::LogicalResult verifyLikeOperands(mlir::Operation *op, mlir::ValueRange operands,
                                       mlir::ValueRange results);

/// Checks that `rows` has a row of `table` for each id.
mlir::LogicalResult verifyLookUp(mlir::Operation *op, mlir::Value table, mlir::Value ids,
                                 mlir::Value rows);

} // namespace lfc::graph
