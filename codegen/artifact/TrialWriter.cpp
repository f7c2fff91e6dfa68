// Says what each operand of a replacement may hold, so that the runtime can try it on made-up data
// without knowing what its kernels compute.

#include "codegen/artifact/ProgramWriter.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/TypeSwitch.h"

#include <cmath>

using namespace mlir;

namespace lfc::codegen {
namespace {

using schema::Content, schema::Effect;

/// Two units in bf16's last place, and twice that where probabilities or decays are rounded too.
/// A sum in f32 differs by its order, and tensor cores truncate as they add.
constexpr float matmulTolerance = 0x1p-6F, chainTolerance = 0x1p-5F, sumTolerance = 0x1p-10F;

class TrialWriter {
public:
  TrialWriter(Operation *command, const SymbolTable &symbols) : command(command), symbols(symbols) {
    for (Value value : distinctOperandsOf(command)) {
      Type element = graph::typeOf(value).getElementType();
      schema::OperandT &operand = operands[value];
      operand.content = !value.getDefiningOp<exec::ViewOp>() ? Content::Workspace
                        : element.isFloat()                  ? Content::Numbers
                        : element.isInteger(1)               ? Content::Flags
                                                             : Content::Bits;
      setRange(value, -1, 1);
    }
    for (Operation *part : exec::partsOf(command)) {
      noteEffects(part);
      TypeSwitch<Operation *>(part)
          .Case<exec::LaunchOp, exec::GemmOp, exec::GroupedGemmOp>([&](auto op) { describe(op); })
          .Case<exec::AttentionOp, exec::AttentionGradOp>([&](auto op) { describeAttention(op); })
          .Case<exec::ScanOp, exec::ScanGradOp>([&](auto op) { describeScan(op); })
          .Case<exec::ScatterOp, exec::ScatterAddOp>([&](auto op) {
            setContent(op.getIds(), Content::Indices, graph::shapeOf(op.getTable()).front());
          });
    }
  }

  schema::TrialT write(const Replacer &replacer, function_ref<uint64_t(Value)> offsetOf) && {
    schema::TrialT trial;
    trial.tolerance = tolerance();
    for (auto &[value, operand] : operands) {
      if (auto range = replacer.rangeOf ? replacer.rangeOf(command, value) : std::nullopt)
        setRange(value, range->first, range->second);
      auto type = cast<MemRefType>(value.getType());
      operand.view = std::make_unique<schema::ViewT>();
      *operand.view = {{},
                       offsetOf(value),
                       graph::elementBytes(type) == 1 ? schema::ElementType::E4M3
                                                      : elementTypeOf(type),
                       type.getShape().vec(),
                       {}};
      llvm::append_range(operand.view->strides, type.getStridesAndOffset().first);
      if (type.getRank() == 0)
        operand.view->shape = operand.view->strides = {1};
      append(trial.operands) = std::move(operand);
    }
    // Views may overlap, and then the content that says most must come last.
    std::ranges::sort(trial.operands, {}, &schema::OperandT::content);
    return trial;
  }

private:
  float tolerance() const {
    auto wrapper = dyn_cast<exec::ReplaceableOp>(command);
    if (wrapper)
      return wrapper.getKind() == "matmul" ? matmulTolerance : chainTolerance;
    return TypeSwitch<Operation *, float>(command)
        .Case<exec::GemmOp, exec::GroupedGemmOp>([](auto op) {
          bool isExact = op.getScales().empty() && op.getC().getType().getElementType().isF32();
          return isExact ? sumTolerance : matmulTolerance;
        })
        .Default(chainTolerance);
  }

  void setRange(Value value, double low, double high) {
    operands[value].low = static_cast<float>(low);
    operands[value].high = static_cast<float>(high);
  }

  void setContent(Value value, Content content, int64_t bound) {
    if (!value)
      return;
    operands[value].content = content;
    operands[value].bound = bound;
  }

  void noteEffects(Operation *part) {
    auto wrapper = dyn_cast<exec::ReplaceableOp>(command);
    SmallVector<exec::Access> accesses = exec::accessesOf(part);
    for (auto [value, access] : llvm::zip_equal(part->getOperands(), accesses))
      if (access.writes)
        operands[value].effect =
            wrapper && exec::isInternal(wrapper, value) ? Effect::Undefined : Effect::Result;
  }

  /// Results then have a deviation below 1, where an epilogue's functions are not yet flat.
  void describeFactor(Value weights, int64_t depth, ValueRange scales) {
    double reach = 3 / std::sqrt(static_cast<double>(depth));
    setRange(weights, -reach, reach);
    for (Value each : scales)
      setRange(each, 0.125, 1);
  }

  void describe(exec::GemmOp op) {
    describeFactor(op.getB(), graph::shapeOf(op.getA()).end()[op.getTransposeA() ? -2 : -1],
                   op.getScales());
  }

  void describe(exec::GroupedGemmOp op) {
    ArrayRef<int64_t> a = graph::shapeOf(op.getA());
    describeFactor(op.getB(), op.getSumsRows() ? a.front() : a.back(), op.getScales());
    setContent(op.getOffsets(), Content::Offsets, a.front());
  }

  /// An integer is an index if it reaches a look-up, and a code if it is shifted. Any other is kept
  /// small, as it may become a float.
  void describe(exec::LaunchOp op) {
    constexpr int64_t smallBound = 8;
    auto kernel = symbols.lookup<exec::KernelOp>(op.getKernelAttr().getAttr());
    for (auto [input, argument] : llvm::zip(op.getInputs(), kernel.getBody().getArguments())) {
      if (operands[input].content != Content::Bits)
        continue;
      std::optional<int64_t> rows;
      bool isCode = graph::elementBytes(graph::typeOf(input)) == 1;
      llvm::SetVector<Value> reached;
      reached.insert(argument);
      for (size_t next = 0; next < reached.size(); ++next)
        for (OpOperand &use : reached[next].getUses()) {
          Operation *user = use.getOwner();
          isCode |= isa<arith::ShRUIOp, arith::ShRSIOp>(user);
          if (isa<graph::EmbeddingOp>(user) && use.getOperandNumber() == 1)
            rows = std::min(rows.value_or(INT64_MAX), graph::shapeOf(user->getOperand(0)).front());
          else
            reached.insert_range(llvm::make_filter_range(user->getResults(), [](Value result) {
              return getElementTypeOrSelf(result).isInteger(32);
            }));
        }
      if (!isCode)
        setContent(input, Content::Indices, rows.value_or(smallBound));
    }
    if (kernel.getLimit() && operands[op.getInputs().back()].content != Content::Offsets)
      setContent(op.getInputs().back(), Content::Count, *kernel.getLimit());
  }

  /// A state lasts for some chunks, and so does a sample.
  template <typename Op>
  void describeScan(Op op) {
    setRange(op.getLogDecay(), -1.0 / static_cast<double>(op.getChunk()), 0);
    setContent(op.getPositions(), Content::Indices, 2 * op.getChunk());
    setContent(op.getCount(), Content::Count, graph::shapeOf(op.getValue())[1]);
    if (!op.getDelta())
      return;
    // With longer keys, or a negative beta, each correction would overshoot more than the last.
    double reach = std::sqrt(3.0 / static_cast<double>(graph::shapeOf(op.getKey()).back()));
    setRange(op.getKey(), -reach, reach);
    setRange(op.getScales().front(), 0, 1);
  }

  template <typename Op>
  void describeAttention(Op op) {
    graph::AttentionAttr settings = op.getSettings();
    int64_t queries = graph::shapeOf(op.getQuery())[1], keys = graph::shapeOf(op.getKey())[1];
    int64_t whole = std::max(settings.getWholeLength(), keys);
    // Scores have a deviation of 2, so that a key too many or too few shows.
    double size = graph::shapeOf(op.getQuery()).back();
    double reach = std::sqrt(6 / (settings.getScale().getValueAsDouble() * std::sqrt(size)));
    setRange(op.getQuery(), -reach, reach);
    setRange(op.getKey(), -reach, reach);
    setContent(op.getSpans(), Content::Spans,
               settings.getLongest() > 0 ? std::min(settings.getLongest(), whole) : whole);
    bool isCached = op.getOrigin() && op.getOrigin().getType().getRank() == 2;
    setContent(op.getOrigin(), isCached ? Content::CacheOrigin : Content::Origin,
               whole - (isCached ? queries : std::max(queries, keys)));

    // A gradient is defined for any lse. The library may lay that of packed samples out in its own
    // way, which all are equal under.
    bool hasOwnLayout = op.getSpans() && !op.getGenerated();
    double lse = std::log(static_cast<double>(keys)) + 2, spread = hasOwnLayout ? 0 : 0.5;
    setRange(op.getLse(), lse - spread, lse + spread);
    if (hasOwnLayout && isa<exec::AttentionOp>(op))
      operands[op.getLse()].effect = Effect::Unordered;
    if (isCached) // which has no gradient
      operands[op.getLse()].effect = Effect::Undefined;
  }

  Operation *command;
  const SymbolTable &symbols;
  llvm::MapVector<Value, schema::OperandT> operands;
};

} // namespace

schema::TrialT trialOf(Operation *command, const Replacer &replacer, const SymbolTable &symbols,
                       function_ref<uint64_t(Value)> offsetOf,
                       std::optional<uint64_t> extentOffset) {
  schema::TrialT trial = TrialWriter(command, symbols).write(replacer, offsetOf);
  if (extentOffset) {
    schema::OperandT &extent = append(trial.operands);
    extent.view = std::make_unique<schema::ViewT>(
        schema::ViewT{{}, *extentOffset, schema::ElementType::I32, {1}, {1}});
    extent.content = Content::Count;
    extent.bound = graph::extentOf(command).getSize();
  }
  return trial;
}

} // namespace lfc::codegen
