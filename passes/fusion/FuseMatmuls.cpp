// dialects/exec/MatmulFusion.h says what a matmul's kernel can take in. This pass finds the
// launches that are next to a matmul, or can be brought there, and takes those that pay.

#include "dialects/exec/MatmulFusion.h"
#include "dialects/graph/Fusion.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_FUSEMATMULS
#include "passes/Passes.h.inc"

namespace {

/// The rows or columns of a usual tile of the result. Each such tile runs a prologue anew.
constexpr int64_t usualTileSide = 128;
/// A GPU does about so many operations in the time that it takes to write a bf16 and read it back.
constexpr int64_t operationsPerRoundTrip = 40;
/// So many parts of the result still leave each a tile of a useful width.
constexpr int64_t mostResultParts = 2;
/// A deeper matmul is worth a pipeline of its own.
constexpr int64_t highestRank = 256;
/// In commands. What a command reads lives for longer when it moves.
constexpr size_t longestMove = 8;

/// What this pass needs to know of either kind of matmul.
struct MatmulShape {
  explicit MatmulShape(exec::GemmOp op)
      : operands{op.getA(), op.getB()}, result(op.getC()), rows(shapeOf(result).front()),
        rowsExtent(op.getTransposeA() ? nullptr : extentOf(op)) {}

  explicit MatmulShape(exec::GroupedGemmOp op)
      : operands{op.getA(), op.getB()}, result(op.getC()), rows(shapeOf(result).end()[-2]) {
    if (op.getSumsRows())
      return;
    rows = llvm::divideCeilSigned(op.getMeanRows().value_or(rows), shapeOf(op.getB()).front());
    if (op.getMeanRows())
      rowOffsets = op.getOffsets();
  }

  std::array<Value, 2> operands;
  Value result;
  /// Of one matrix of the result, or of an average group.
  int64_t rows;
  /// Where the rows that are computed end; both are null if all are.
  ExtentAttr rowsExtent;
  Value rowOffsets;
};

int64_t denseBytesOf(Value view) {
  return typeOf(view).getNumElements() * elementBytes(typeOf(view));
}

/// Whether two views are the same elements in the same order, whatever their shapes.
bool areSameElements(Value first, Value second) {
  auto isDense = [](Value view) {
    return cast<MemRefType>(view.getType()).getLayout().isIdentity();
  };
  exec::Access a = exec::accessTo(first, false), b = exec::accessTo(second, false);
  return isDense(first) && isDense(second) && elementOf(first) == elementOf(second) &&
         std::tie(a.base, a.begin, a.end) == std::tie(b.base, b.begin, b.end);
}

bool touches(Operation *command, const exec::Access &access) {
  return llvm::any_of(exec::accessesOf(command),
                      [&](const exec::Access &own) { return own.conflictsWith(access); });
}

bool mustKeepOrder(Operation *first, Operation *second) {
  return llvm::any_of(exec::accessesOf(first),
                      [&](const exec::Access &access) { return touches(second, access); });
}

/// The commands before or after a matmul that may change places with it, the nearest first.
SmallVector<Operation *> commandsBeside(Operation *matmul, bool after, bool passesMatmuls) {
  SmallVector<Operation *> commands;
  auto step = [&](Operation *op) { return after ? op->getNextNode() : op->getPrevNode(); };
  for (Operation *op = step(matmul); op; op = step(op)) {
    if (isa<exec::LaunchOp>(op) || (passesMatmuls && isa<exec::GemmOp, exec::GroupedGemmOp>(op)))
      commands.push_back(op);
    else if (exec::isCommand(op))
      break;
    if (commands.size() == longestMove)
      break;
  }
  return commands;
}

/// Whether the view lies in an allocation that is written once and read once.
bool isOnlyPassedOn(Value view) {
  Value base = exec::accessTo(view, false).base;
  if (!base.getDefiningOp<exec::AllocOp>())
    return false;
  size_t uses = 0;
  for (Operation *each : base.getUsers())
    uses += llvm::range_size(each->getUses());
  return uses == 2;
}

/// Whether the commands after `first`, up to `last`, leave all of `views` as they are.
bool stayUnchanged(ValueRange views, Operation *first, Operation *last) {
  for (Operation *op = first->getNextNode(); op != last->getNextNode(); op = op->getNextNode())
    if (exec::isCommand(op) &&
        llvm::any_of(views, [&](Value view) { return touches(op, exec::accessTo(view, false)); }))
      return false;
  return true;
}

bool isPlain(exec::GemmOp op) { return !op.getTransposeA() && typeOf(op.getC()).getRank() == 2; }
bool isPlain(exec::GroupedGemmOp op) { return !op.getSumsRows(); }

bool suitsAsTerm(exec::GemmOp term, exec::GemmOp matmul) {
  return !term.getBias() && extentOf(term) == extentOf(matmul);
}
bool suitsAsTerm(exec::GroupedGemmOp term, exec::GroupedGemmOp matmul) {
  return term.getOffsets() == matmul.getOffsets();
}

template <typename Op>
Operation *findLowRankTerm(Op matmul) {
  if (!isPlain(matmul) || !matmul.getAccumulate() || !elementOf(matmul.getA()).isBF16())
    return nullptr;
  SmallVector<Operation *> earlier =
      commandsBeside(matmul, /*after=*/false, /*passesMatmuls=*/true);
  auto *last = llvm::find_if(
      earlier, [&](Operation *op) { return touches(op, exec::accessTo(matmul.getC(), true)); });
  auto term = last == earlier.end() ? nullptr : dyn_cast<Op>(*last);
  bool suits = term && isPlain(term) && suitsAsTerm(term, matmul) && !term.getAccumulate() &&
               term.getC() == matmul.getC() && elementOf(term.getA()).isBF16() &&
               shapeOf(term.getA()).back() <= highestRank;
  return suits ? term.getOperation() : nullptr;
}

/// Its factors must stay as they are until the `last` command that is fused has run.
Operation *lowRankTermOf(Operation *matmul, Operation *last) {
  auto dense = dyn_cast<exec::GemmOp>(matmul);
  Operation *term =
      dense ? findLowRankTerm(dense) : findLowRankTerm(cast<exec::GroupedGemmOp>(matmul));
  return term && stayUnchanged(term->getOperands().take_front(2), term, last) ? term : nullptr;
}

class MatmulFuser {
public:
  MatmulFuser(Operation *matmul, const MatmulShape &shape, const SymbolTable &symbols,
              bool passesMatmuls)
      : matmul(matmul), shape(shape), symbols(symbols), passesMatmuls(passesMatmuls) {}

  void fuse() const {
    exec::LaunchOp epilogue = findEpilogue();
    Operation *last = epilogue ? epilogue : matmul;
    SmallVector<Operation *> commands = {findPrologue(0, last), findPrologue(1, last),
                                         lowRankTermOf(matmul, last), matmul, epilogue};
    llvm::erase(commands, nullptr);
    if (commands.size() > 1)
      exec::wrapCommands(commands, exec::matmulKind);
  }

private:
  exec::KernelOp kernelOf(exec::LaunchOp launch) const {
    return symbols.lookup<exec::KernelOp>(launch.getKernelAttr().getAttr());
  }

  /// A launch that gives the rows past the matmul's a meaning must run on those too.
  bool stopsWithMatmul(exec::LaunchOp launch) const {
    if (!shape.rowOffsets)
      return !shape.rowsExtent || extentOf(launch) == shape.rowsExtent;
    if (kernelOf(launch).getLimit() != shapeOf(shape.result).front())
      return false;
    exec::Access limit = exec::accessTo(launch.getInputs().back(), false),
                 offsets = exec::accessTo(shape.rowOffsets, false);
    return limit.base == offsets.base && limit.end == offsets.end;
  }

  /// Blocks run in any order, so one's stores must miss whatever another multiplies.
  bool spoilsOperands(exec::LaunchOp launch) const {
    return llvm::any_of(matmul->getOperands(), [&](Value operand) {
      return operand != shape.result && touches(launch, exec::accessTo(operand, false));
    });
  }

  /// Only the first command that must follow the matmul can be its epilogue.
  exec::LaunchOp findEpilogue() const {
    SmallVector<Operation *> later = commandsBeside(matmul, /*after=*/true, passesMatmuls);
    auto *first = llvm::find_if(later, [&](Operation *op) { return mustKeepOrder(matmul, op); });
    auto launch = first == later.end() ? nullptr : dyn_cast<exec::LaunchOp>(*first);
    if (!launch || typeOf(shape.result).getRank() != 2)
      return nullptr;
    OperandRange inputs = launch.getInputs();
    auto isResult = [&](Value input) { return exec::overlap(input, shape.result); };
    unsigned input = llvm::find_if(inputs, isResult) - inputs.begin();
    if (llvm::count_if(inputs, isResult) != 1 || !areSameElements(inputs[input], shape.result) ||
        !stopsWithMatmul(launch) || spoilsOperands(launch))
      return nullptr;
    std::optional<exec::Epilogue> epilogue =
        exec::Epilogue::of(kernelOf(launch), input, shapeOf(shape.result).back());
    if (!epilogue ||
        (epilogue->needsAlignedRows && (isa<exec::GroupedGemmOp>(matmul) || shape.rowsExtent)))
      return nullptr;
    bool pays = epilogue->parts <= mostResultParts &&
                epilogue->bytesReadAgain <= denseBytesOf(shape.result);
    return pays ? launch : nullptr;
  }

  bool paysAsPrologue(exec::KernelOp kernel, unsigned operand) const {
    if (exec::gatherOf(kernel))
      return true;
    Block &body = kernel.getBody().front();
    int64_t operations = llvm::count_if(llvm::make_pointer_range(body), isComputing);
    int64_t across = operand == 0 ? shapeOf(shape.result).back() : shape.rows;
    int64_t repeats = llvm::divideCeilSigned(across, usualTileSide) - 1;
    return repeats * operations <= operationsPerRoundTrip;
  }

  /// Its inputs must stay as they are until the `last` command that is fused has run.
  exec::LaunchOp findPrologue(unsigned operand, Operation *last) const {
    Value view = shape.operands[operand];
    SmallVector<Operation *> earlier = commandsBeside(matmul, /*after=*/false, passesMatmuls);
    auto *found = llvm::find_if(
        earlier, [&](Operation *op) { return touches(op, exec::accessTo(view, false)); });
    auto launch = found == earlier.end() ? nullptr : dyn_cast<exec::LaunchOp>(*found);
    if (!launch || !elementOf(view).isBF16() || !exec::canBePrologue(kernelOf(launch)) ||
        !areSameElements(launch.getOutputs().front(), view) || !isOnlyPassedOn(view) ||
        !paysAsPrologue(kernelOf(launch), operand))
      return nullptr;
    return stayUnchanged(launch.getInputs(), launch, last) ? launch : nullptr;
  }

  Operation *matmul;
  const MatmulShape &shape;
  const SymbolTable &symbols;
  bool passesMatmuls;
};

struct FuseMatmuls : impl::FuseMatmulsBase<FuseMatmuls> {
  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    for (auto task : getOperation().getOps<func::FuncOp>())
      for (Block *block : blocksOf(task))
        fuseIn(*block, symbols);
  }

  static void fuseIn(Block &block, const SymbolTable &symbols) {
    // Earlier passes have ordered the matmuls so as to hide any collectives.
    bool passesMatmuls = block.getOps<exec::StartOp>().empty();
    llvm::SetVector<Operation *> matmuls;
    for (Operation *op : llvm::make_filter_range(llvm::make_pointer_range(block), isFusible)) {
      matmuls.remove(lowRankTermOf(op, op));
      matmuls.insert(op);
    }
    for (Operation *op : matmuls)
      TypeSwitch<Operation *>(op).Case<exec::GemmOp, exec::GroupedGemmOp>([&](auto matmul) {
        MatmulFuser(op, MatmulShape(matmul), symbols, passesMatmuls).fuse();
      });
  }

  /// Batches of matmuls are left alone.
  static bool isFusible(Operation *op) {
    return isa<exec::GemmOp, exec::GroupedGemmOp>(op) && !elementOf(op->getOperand(0)).isF32() &&
           typeOf(op->getOperand(0)).getRank() == 2;
  }
};

} // namespace
} // namespace lfc::passes
