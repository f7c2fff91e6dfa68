#include "codegen/artifact/AssignLibraries.h"

#include "codegen/artifact/Replacers.h"
#include "codegen/cpu/CpuScan.h"
#include "codegen/targets/AttentionLibrary.h"
#include "dialects/exec/Exec.h"

#include "mlir/IR/Builders.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

/// What would run a matmul or an attention that had no replacement.
struct Baseline {
  /// Why that is a plain kernel; empty if it is the library.
  std::string obstacle;
  /// The subject of a sentence about it, with its verb.
  StringRef what;
  uint64_t workspaceBytes = 0;
  /// Whether the library leaves enough unused that our kernels are worth timing against it.
  bool mayLose = false;

  bool isPlain() const { return !obstacle.empty(); }
};

void giveWorkspace(Operation *command, uint64_t bytes) {
  if (bytes == 0)
    return;
  OpBuilder builder(isa<exec::ReplaceableOp>(command->getParentOp()) ? command->getParentOp()
                                                                     : command);
  auto type = MemRefType::get(static_cast<int64_t>(bytes), builder.getI8Type());
  Value workspace = exec::AllocOp::create(builder, command->getLoc(), type,
                                          graph::MemoryKind::Workspace, nullptr);
  TypeSwitch<Operation *>(command)
      .Case<exec::GemmOp, exec::GroupedGemmOp, exec::AttentionOp, exec::AttentionGradOp,
            exec::ScanOp, exec::ScanGradOp, exec::ReplaceableOp>(
          [&](auto op) { op.getWorkspaceMutable().assign(workspace); });
}

/// A replacement may read its command's extent, which no fusion need have asked for.
void declareExtentInput(graph::ExtentAttr extent, SymbolTable &symbols) {
  std::string name = exec::extentInputName(extent);
  if (symbols.lookup(name))
    return;
  OpBuilder builder(extent.getContext());
  auto buffer = exec::BufferOp::create(builder, builder.getUnknownLoc(), name,
                                       graph::MemoryKind::Other, sizeof(int32_t));
  buffer.setInput("extent");
  buffer.setType(RankedTensorType::get({}, builder.getI32Type()));
  buffer.setBatched(true);
  buffer.setExtentAttr(extent);
  symbols.insert(buffer, symbols.getOp()->getRegion(0).front().begin());
}

bool isDense(TypedValue<MemRefType> view) {
  return view.getType().areTrailingDimsContiguous(view.getType().getRank());
}

struct AssignLibraries : PassWrapper<AssignLibraries, OperationPass<ModuleOp>> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(AssignLibraries)

  explicit AssignLibraries(TargetFinder finder) : findTarget(std::move(finder)) {}
  AssignLibraries(const AssignLibraries &other)
      : PassWrapper(other), findTarget(other.findTarget) {}

  StringRef getArgument() const override { return "assign-libraries"; }
  StringRef getDescription() const override {
    return "Chooses a library or a generated kernel for each matmul and attention";
  }

  template <typename Op>
  schema::AttentionCall callOf(Op op) {
    ArrayRef<int64_t> query = graph::shapeOf(op.getQuery()), value = graph::shapeOf(op.getValue());
    auto count = [](int64_t size) { return static_cast<uint64_t>(size); };
    return {.batch = count(query[0]),
            .length = count(query[1]),
            .heads = count(query[2]),
            .kvHeads = count(value[2]),
            .keySize = count(query[3]),
            .valueSize = count(value[3]),
            .causal = op.getSettings().getCausal(),
            .hasSpans = static_cast<bool>(op.getSpans()),
            .isCached = op.getOrigin() && op.getOrigin().getType().getRank() == 2,
            .hasDropout = static_cast<bool>(op.getSettings().getDropout()),
            .deterministic = deterministic};
  }

  /// Why the GPU's library cannot take an attention; empty if it can. It takes both passes of one
  /// that `isTrained` or neither, as they share lse's layout and dropout's mask.
  template <typename Op>
  std::string obstacleTo(Op op, const GpuDescription &gpu, bool isTrained) {
    graph::AttentionAttr settings = op.getSettings();
    schema::AttentionCall call = callOf(op);
    if (!gpu.hasAttentionLibrary)
      return "the target has no attention library";
    if (!op.getQuery().getType().getElementType().isBF16())
      return "the library has no f32 attention; precision=bf16 is faster";

    if (settings.getChunk() > 0)
      return "the library takes no chunked attention";
    if (settings.getGaps())
      return "the library takes no prompt that two replies share";
    if (settings.getSharesLse() && packingOf(call, gpu) == schema::Packing::Ragged)
      return "for packed samples the library gives no log-sum-exp, which sinks need";

    std::string pass = !isTrained ? "forward" : deterministic ? "deterministic" : "backward";
    std::string inPass = "on " + gpu.chip + " the library's " + pass +
                         (pass == "deterministic" ? " backward" : "") + " pass takes ";
    auto takes = [&](StringRef what) { return llvm::is_contained(attentionList(gpu, pass), what); };
    if (settings.getSoftcap() && !takes("softcap"))
      return inPass + "no soft cap";
    if (settings.getAlibi() && !takes("alibi"))
      return inPass + "no ALiBi";
    uint64_t largest = takes("wide_heads") ? 256 : 128;
    bool isLatent = call.keySize == 192 && call.valueSize == 128 && gpu.hasLatentAttention;
    for (uint64_t size : {call.keySize, call.valueSize})
      if (!isLatent && (size % 8 != 0 || size > largest))
        return "the head size is " + std::to_string(size) + ", and " + inPass +
               "multiples of 8 up to " + std::to_string(largest) +
               (gpu.hasLatentAttention && largest < 192 ? ", or keys of 192 with values of 128"
                                                        : "");

    int64_t keys = op.getKey().getType().getDimSize(1);
    if (keys == 1)
      return "the library takes no sequences of one token";
    if (gpu.leavesHalfTileUnmasked && !call.causal && keys % 128 == 64)
      return "on " + gpu.chip + " the library may give NaN for a block of " + std::to_string(keys) +
             " keys with no causal mask; a multiple of 128 is safe";
    if (settings.getWholeLength() > keys)
      return "the library cannot place a window, dropout, ALiBi or packed samples in a block of a "
             "ring; parallel.cp_mode=ulysses needs no such block";
    if (deterministic && call.hasDropout)
      return "deterministic is set, and the library would draw its own dropout mask";
    bool isMasked = packingOf(call, gpu) == schema::Packing::Masked;
    if (isMasked && !takes("mask"))
      return inPass + "no mask to keep packed samples apart";
    if (isMasked && call.length > schema::longestMaskedSequence)
      return "a packed sequence has " + std::to_string(call.length) + " tokens, and on " +
             gpu.chip + " the library keeps its samples apart by a mask of up to " +
             std::to_string(schema::longestMaskedSequence) +
             (call.causal ? "; lower seq_length or micro_batch_size" : "; lower data.patch_budget");
    return "";
  }

  static std::string obstacleTo(exec::GroupedGemmOp op, const GpuDescription &gpu) {
    if (!gpu.hasGroupedGemmLibrary)
      return "the target has no library for them";
    if (op.getA().getType().getElementType().isF32())
      return "the library has no f32 grouped matmul; precision=bf16 is faster";
    for (Value operand : {op.getA(), op.getB(), op.getC()})
      if (int64_t size = graph::shapeOf(operand).back(); size % schema::groupedGemmColumns != 0)
        return "a rank's hidden size or expert width comes to " + std::to_string(size) +
               ", and the library takes multiples of " + std::to_string(schema::groupedGemmColumns);
    for (Value operand : {op.getA(), op.getB(), op.getC()})
      if (auto view = operand.getDefiningOp<exec::ViewOp>(); view && view.getOffset() % 16 != 0)
        return "an operand does not start at a multiple of 16 bytes";
    return "";
  }

  static Baseline baselineOf(exec::GemmOp op, const GpuDescription &gpu) {
    if (!gpu.hasGemmLibrary)
      return {"the target has no library for them", "each matmul runs"};
    if (op.getAddend() && !gpu.hasStridedAddends &&
        !(isDense(op.getAddend()) && isDense(op.getC())))
      return {"the library adds only to dense matrices", "some of Muon's matmuls run"};
    return {.workspaceBytes = schema::gemmWorkspaceBytes, .mayLose = op.getSymmetric()};
  }

  static Baseline baselineOf(exec::GroupedGemmOp op, const GpuDescription &gpu) {
    Baseline baseline{obstacleTo(op, gpu), "the experts' matmuls run", 0, true};
    if (!baseline.isPlain())
      baseline.workspaceBytes = schema::groupedGemmWorkspaceBytes(
          graph::shapeOf(op.getOffsets())[0] - 1, graph::shapeOf(op.getA()).back(),
          graph::shapeOf(op.getC()).back());
    return baseline;
  }

  template <typename Op>
  Baseline baselineOf(Op op, const GpuDescription &gpu, bool isTrained) {
    schema::AttentionCall call = callOf(op);
    std::string obstacle = obstacleTo(op, gpu, isTrained);
    if (!obstacle.empty())
      return plainAttention(op, std::move(obstacle));
    schema::Packing packing = packingOf(call, gpu);
    return {"", "attention runs",
            isa<exec::AttentionOp>(op) ? call.forwardBytes(packing) : call.backwardBytes(packing),
            /*mayLose=*/true};
  }

  static Baseline plainAttention(Operation *command, std::string obstacle) {
    auto gradient = dyn_cast<exec::AttentionGradOp>(command);
    return {std::move(obstacle), "attention runs",
            gradient ? gradient.getLse().getType().getNumElements() * sizeof(float) : 0};
  }

  void findBaselines(const GpuDescription &gpu) {
    DenseSet<Attribute> trained;
    getOperation().walk([&](exec::AttentionGradOp op) { trained.insert(attentionFamilyOf(op)); });
    getOperation().walk([&](exec::GemmOp op) { baselines[op] = baselineOf(op, gpu); });
    getOperation().walk([&](exec::GroupedGemmOp op) { baselines[op] = baselineOf(op, gpu); });
    getOperation().walk([&](Operation *command) {
      TypeSwitch<Operation *>(command).Case<exec::AttentionOp, exec::AttentionGradOp>([&](auto op) {
        baselines[op] = baselineOf(op, gpu, trained.contains(attentionFamilyOf(op)));
      });
      TypeSwitch<Operation *>(command).Case<exec::ScanOp, exec::ScanGradOp>([&](auto op) {
        baselines[op] = {"no library has one",
                         op.getDelta() ? "each delta rule runs" : "each scan runs",
                         static_cast<uint64_t>(ScanProblem::of(op).plainWorkspaceBytes())};
      });
    });
  }

  /// What the command gets if our kernels take it.
  exec::Replacement wishOf(Operation *command, bool isTimed) {
    using enum exec::Replacement;
    if (kernels == "own" || llvm::any_of(exec::partsOf(command), [&](Operation *part) {
          return baselines.lookup(part).isPlain();
        }))
      return Preferred;
    if (kernels == "library")
      return None;
    auto wrapper = dyn_cast<exec::ReplaceableOp>(command);
    // No library draws a mask that every layout repeats.
    if (wrapper ? wrapper.getKind() != "matmul" : hasDropout(command))
      return Preferred;
    return isTimed && (wrapper || baselines.lookup(command).mayLose) ? Candidate : None;
  }

  static bool hasDropout(Operation *command) {
    return TypeSwitch<Operation *, bool>(command)
        .Case<exec::AttentionOp, exec::AttentionGradOp>(
            [](auto op) { return static_cast<bool>(op.getSettings().getDropout()); })
        .Default(false);
  }

  void markReplacements(const Target &found) {
    bool isTimed = timesReplacements(found, deterministic);
    auto ask = [&](Operation *command) {
      exec::Replacement wish = wishOf(command, isTimed);
      if (wish == exec::Replacement::None)
        return false;
      Bid &bid = bids[command] = bidFor({command, *found.gpu, deterministic, isTimed});
      exec::setReplacement(command, bid.isTaken() ? wish : exec::Replacement::None);
      return bid.isTaken();
    };
    getOperation().walk([&](exec::ReplaceableOp wrapper) {
      if (ask(wrapper))
        return;
      bids.erase(wrapper);
      exec::unwrapCommands(wrapper);
    });
    DenseMap<Attribute, std::string> refused;
    for (Operation *command : llvm::make_first_range(baselines))
      if (!isa<exec::ReplaceableOp>(command->getParentOp()) && !ask(command))
        if (Attribute family = attentionFamilyOf(command))
          refused.try_emplace(family, bids.lookup(command).offer.obstacle);
    for (auto &[command, baseline] : baselines) {
      if (!attentionFamilyOf(command))
        continue;
      if (auto other = refused.find(attentionFamilyOf(command)); other != refused.end()) {
        exec::setReplacement(command, exec::Replacement::None);
        bids[command].offer = {other->second};
      } else if (hasDropout(command)) { // only the plain kernel draws the same mask
        baseline = plainAttention(command, "the library would draw its own dropout mask");
      }
    }
  }

  void settle(Operation *command, const Baseline &baseline, const GpuDescription &gpu) {
    Offer offer = bids.lookup(command).offer;
    giveWorkspace(command, std::max<uint64_t>(baseline.workspaceBytes,
                                              offer.obstacle.empty() ? offer.workspaceBytes : 0));
    if (baseline.isPlain())
      TypeSwitch<Operation *>(command)
          .Case<exec::GemmOp, exec::GroupedGemmOp, exec::AttentionOp, exec::AttentionGradOp>(
              [](auto op) { op.setGenerated(true); });
    if (exec::replacementOf(command) == exec::Replacement::Preferred ||
        exec::replacementOf(command->getParentOp()) == exec::Replacement::Preferred)
      return;
    if (baseline.isPlain())
      exec::noteFallback(
          getOperation(),
          baseline.what + " as a slower, generated kernel: " + baseline.obstacle +
              (offer.obstacle.empty() ? "" : "; and for lfc's tensor-core kernels, ") +
              offer.obstacle);
    else if (isa<exec::GroupedGemmOp>(command) && gpu.groupedGemmIsDated)
      exec::noteFallback(getOperation(), "the experts' matmuls run as kernels for an older "
                                         "chip, well below the peak of " +
                                             gpu.chip);
  }

  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (!llvm::is_contained({"auto", "own", "library"}, StringRef(kernels))) {
      module.emitError() << "kernels is " << kernels << ", and must be auto, own or library";
      return signalPassFailure();
    }
    llvm::Expected<Target> found = findTarget(target);
    if (!found) {
      module.emitError() << toString(found.takeError());
      return signalPassFailure();
    }
    // The CPU's library takes everything, and keeps its own scratch memory for each thread.
    if (!found->gpu) {
      module.walk([&](Operation *command) {
        TypeSwitch<Operation *>(command).Case<exec::ScanOp, exec::ScanGradOp>([&](auto op) {
          giveWorkspace(op, cpuScanWorkspaceBytes(ScanProblem::of(op), *found->host));
        });
      });
      return module.walk(exec::unwrapCommands);
    }

    baselines.clear();
    bids.clear();
    findBaselines(*found->gpu);
    markReplacements(*found);
    for (const auto &[command, baseline] : baselines)
      settle(command, baseline, *found->gpu);
    module.walk([&](exec::ReplaceableOp wrapper) {
      giveWorkspace(wrapper, bids.at(wrapper).offer.workspaceBytes);
    });
    SymbolTable symbols(module);
    llvm::SetVector<graph::ExtentAttr> extents;
    module.walk([&](Operation *op) {
      if (exec::replacementOf(op) != exec::Replacement::None && graph::extentOf(op))
        extents.insert(graph::extentOf(op));
    });
    for (graph::ExtentAttr extent : extents)
      declareExtentInput(extent, symbols);
    if (deterministic)
      module->setDiscardableAttr(exec::deterministicKey, UnitAttr::get(&getContext()));
  }

  /// Of each matmul and attention, wrapped or not.
  llvm::MapVector<Operation *, Baseline> baselines;
  DenseMap<Operation *, Bid> bids;
  TargetFinder findTarget;
  Option<std::string> target{*this, "target", llvm::cl::desc("A recipe's target"),
                             llvm::cl::init("cpu")};
  Option<bool> deterministic{*this, "deterministic", llvm::cl::desc("A recipe's deterministic")};
  Option<std::string> kernels{*this, "kernels", llvm::cl::desc("A recipe's kernels"),
                              llvm::cl::init("auto")};
};

} // namespace

std::unique_ptr<Pass> createAssignLibraries(TargetFinder findTarget, bool deterministic,
                                            const std::string &kernels) {
  auto pass = std::make_unique<AssignLibraries>(std::move(findTarget));
  pass->deterministic = deterministic;
  pass->kernels = kernels;
  return pass;
}

} // namespace lfc::codegen
