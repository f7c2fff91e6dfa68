#include "codegen/tiles/attention/Attention.h"

#include "codegen/tiles/attention/Backward.h"
#include "codegen/tiles/attention/Forward.h"
#include "dialects/exec/Exec.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

using namespace tiles;

OperandFacts operandFactsOf(Operation *command) {
  OperandFacts facts;
  for (Value operand : attentionOperandsOf(command))
    if (operand && graph::elementOf(operand).isBF16() &&
        exec::accessTo(operand, /*writes=*/false).begin % facts.alignment != 0)
      facts.alignment = graph::elementBytes(graph::typeOf(operand));
  if (graph::ExtentAttr extent = graph::extentOf(command))
    facts.tokensPerCount = graph::shapeOf(command->getOperand(0))[1] / extent.getSize();
  return facts;
}

/// The best guess, and if it is to be timed also the next.
std::vector<Tiling> candidatesFor(const SweepShape &shape, const ReplacementRequest &request) {
  std::vector<Tiling> all = tilingsFor(shape, request.gpu);
  all.resize(std::min<size_t>(all.size(), request.isTimed ? 2 : 1));
  return all;
}

Offer offerOf(ArrayRef<SweepShape> shapes, int64_t workspaceFloats, const GpuDescription &gpu) {
  if (!gpu.mma)
    return {"the target's description has no `mma` instruction"};
  for (const SweepShape &shape : shapes)
    if (tilingsFor(shape, gpu).empty())
      return {"a head of size " + std::to_string(shape.tensors[KeySide].size) +
              " fits neither the registers nor the " + std::to_string(gpu.mostSharedBytes()) +
              " bytes of shared memory of " + gpu.chip};
  return {"", workspaceFloats * static_cast<int64_t>(sizeof(float))};
}

} // namespace

std::optional<Offer> offerAttention(const ReplacementRequest &request) {
  Operation *command = request.command;
  if (isa<exec::AttentionOp>(command)) {
    AttentionForward pass(attentionProblemOf(command), {}, request.gpu);
    return offerOf(pass.shape(), pass.workspaceFloats(), request.gpu);
  }
  if (!isa<exec::AttentionGradOp>(command))
    return std::nullopt;
  AttentionBackward pass(attentionGradProblemOf(command), {}, request.gpu);
  return offerOf({pass.keyShape(), pass.queryShape()}, pass.workspaceFloats(), request.gpu);
}

SmallVector<TileChoice, 1> emitAttention(const KernelSite &site,
                                         const ReplacementRequest &request) {
  Operation *command = request.command;
  OperandFacts facts = operandFactsOf(command);
  SmallVector<TileChoice, 1> choices;
  auto nextSite = [&] {
    std::string suffix = choices.empty() ? "" : "_" + std::to_string(choices.size());
    return KernelSite{site.module, site.location, site.name + suffix, site.gpu};
  };
  auto add = [&](ArrayRef<GpuKernel> kernels, Value workspace) {
    SmallVector<Value> arguments = attentionOperandsOf(command);
    arguments.push_back(workspace);
    TileChoice &choice = choices.emplace_back();
    for (const GpuKernel &kernel : kernels)
      choice.push_back({kernel, arguments, facts.tokensPerCount > 0});
  };

  if (auto op = dyn_cast<exec::AttentionOp>(command)) {
    AttentionForward pass(attentionProblemOf(op), facts, request.gpu);
    for (const Tiling &tiling : candidatesFor(pass.shape(), request))
      add(pass.emit(nextSite(), tiling), pass.workspaceFloats() > 0 ? op.getWorkspace() : Value());
    return choices;
  }
  AttentionBackward pass(attentionGradProblemOf(command), facts, request.gpu);
  for (auto [ofKeys, ofQueries] : llvm::zip(candidatesFor(pass.keyShape(), request),
                                            candidatesFor(pass.queryShape(), request)))
    add(pass.emit(nextSite(), ofKeys, ofQueries),
        cast<exec::AttentionGradOp>(command).getWorkspace());
  return choices;
}

} // namespace lfc::codegen
