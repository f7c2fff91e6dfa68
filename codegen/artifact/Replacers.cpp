#include "codegen/artifact/Replacers.h"

#include "codegen/tiles/attention/Attention.h"
#include "codegen/tiles/matmul/Matmul.h"
#include "codegen/tiles/scan/ScanReplacer.h"
#include "dialects/exec/Exec.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

const std::vector<Replacer> replacers = {
    // Attention
    {offerAttention, emitAttention},

    // Matmuls
    {offerMatmul, emitMatmul, matmulRangeOf},

    // Scans
    {offerScan, emitScan},
};

} // namespace

Bid bidFor(const ReplacementRequest &request) {
  Operation *command = request.command;
  bool isF32 = !isa<exec::ReplaceableOp>(command) &&
               graph::typeOf(command->getOperand(0)).getElementType().isF32();
  if (request.gpu.peakBf16Flops > 0 && !isF32)
    for (const Replacer &replacer : replacers)
      if (std::optional<Offer> offer = replacer.offer(request))
        return {&replacer, std::move(*offer)};
  return {};
}

Attribute attentionFamilyOf(Operation *command) {
  return TypeSwitch<Operation *, Attribute>(command)
      .Case<exec::AttentionOp, exec::AttentionGradOp>([](auto op) {
        Builder b(op.getContext());
        return b.getArrayAttr({op.getSettings(),
                               b.getDenseI64ArrayAttr(graph::shapeOf(op.getQuery())),
                               b.getDenseI64ArrayAttr(graph::shapeOf(op.getValue()))});
      })
      .Default(Attribute());
}

} // namespace lfc::codegen
