#include "codegen/artifact/AssignLibraries.h"

#include "codegen/targets/AttentionLibrary.h"
#include "dialects/exec/Exec.h"

#include "mlir/IR/Builders.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

template <typename Op>
void giveWorkspace(Op op, uint64_t bytes) {
  OpBuilder builder(op);
  auto type = MemRefType::get(static_cast<int64_t>(bytes), builder.getI8Type());
  op.getWorkspaceMutable().assign(
      exec::AllocOp::create(builder, op.getLoc(), type, graph::MemoryKind::Workspace, nullptr));
}

/// The same for an attention and its gradient.
template <typename Op>
std::tuple<Attribute, ArrayRef<int64_t>, ArrayRef<int64_t>> kindOf(Op op) {
  return {op.getSettings(), graph::shapeOf(op.getQuery()), graph::shapeOf(op.getValue())};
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

  void runOnOperation() override {
    llvm::Expected<Target> found = findTarget(target);
    if (!found) {
      getOperation().emitError() << toString(found.takeError());
      return signalPassFailure();
    }
    // The CPU's library takes everything, and keeps its own scratch memory for each thread.
    if (!found->gpu)
      return;

    auto generate = [&](auto op, const Twine &what, const Twine &reason) {
      op.setGenerated(true);
      exec::noteFallback(getOperation(), what + " as a slower, generated kernel: " + reason);
    };
    getOperation().walk([&](exec::GemmOp op) {
      if (!found->gpu->hasGemmLibrary)
        generate(op, "each matmul runs", "the target has no library for them");
      else if (op.getAddend() && !found->gpu->hasStridedAddends &&
               !(isDense(op.getAddend()) && isDense(op.getC())))
        generate(op, "some of Muon's matmuls run", "the library adds only to dense matrices");
      else
        giveWorkspace(op, schema::gemmWorkspaceBytes);
    });
    getOperation().walk([&](exec::GroupedGemmOp op) {
      if (std::string obstacle = obstacleTo(op, *found->gpu); !obstacle.empty())
        return generate(op, "the experts' matmuls run", obstacle);
      giveWorkspace(op, schema::groupedGemmWorkspaceBytes(graph::shapeOf(op.getOffsets())[0] - 1,
                                                          graph::shapeOf(op.getA()).back(),
                                                          graph::shapeOf(op.getC()).back()));
      if (found->gpu->groupedGemmIsDated)
        exec::noteFallback(getOperation(), "the experts' matmuls run as kernels for an older "
                                           "chip, well below the peak of " +
                                               found->gpu->chip);
    });
    DenseSet<decltype(kindOf(exec::AttentionOp()))> trained;
    getOperation().walk([&](exec::AttentionGradOp op) { trained.insert(kindOf(op)); });
    getOperation().walk([&](exec::AttentionOp op) {
      if (std::string obstacle = obstacleTo(op, *found->gpu, trained.contains(kindOf(op)));
          !obstacle.empty())
        return generate(op, "attention runs", obstacle);
      schema::AttentionCall call = callOf(op);
      giveWorkspace(op, call.forwardBytes(packingOf(call, *found->gpu)));
    });
    getOperation().walk([&](exec::AttentionGradOp op) {
      if (std::string obstacle = obstacleTo(op, *found->gpu, true); !obstacle.empty()) {
        generate(op, "attention runs", obstacle);
        return giveWorkspace(op, op.getLse().getType().getNumElements() * sizeof(float));
      }
      schema::AttentionCall call = callOf(op);
      giveWorkspace(op, call.backwardBytes(packingOf(call, *found->gpu)));
    });
  }

  TargetFinder findTarget;
  Option<std::string> target{*this, "target", llvm::cl::desc("A recipe's target"),
                             llvm::cl::init("cpu")};
  Option<bool> deterministic{*this, "deterministic", llvm::cl::desc("A recipe's deterministic")};
};

} // namespace

std::unique_ptr<Pass> createAssignLibraries(TargetFinder findTarget, bool deterministic) {
  auto pass = std::make_unique<AssignLibraries>(std::move(findTarget));
  pass->deterministic = deterministic;
  return pass;
}

} // namespace lfc::codegen
