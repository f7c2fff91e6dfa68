#include "tools/lib/compiler/Footprint.h"

#include "runtime/support/Error.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace lfc {
namespace {

std::string inUnits(uint64_t bytes) {
  return bytes >= 1 << 30 ? fmt::format("{:.2f} GiB", bytes / 0x1p30)
                          : fmt::format("{:.2f} MiB", bytes / 0x1p20);
}

} // namespace

std::vector<Footprint> footprintsOf(ModuleOp module, const codegen::Target &target) {
  std::vector<Footprint> footprints;
  for (const exec::Program &program : exec::programsOf(module)) {
    Footprint &own = footprints.emplace_back(exec::memoryUseOf(program));
    if (!target.host)
      own.communicatorBytes = target.gpu->memoryOfCommunicators(exec::communicatorPeers(program));
    if (!target.gpu)
      own.offloadedBytes = own.arena.hostBytes;
  }
  return footprints;
}

void refuseFootprint(const Footprint &footprint, const CompileOptions &options,
                     double expertReserve) {
  const codegen::Target &target = options.target;
  std::string mode = options.recompute == "auto" ? "full" : options.recompute;
  const exec::MemoryUse &use = footprint.arena;
  std::vector<std::string> shares;
  for (auto [kind, bytes] : llvm::enumerate(use.byKind))
    if (bytes > 0)
      shares.push_back(stringifyMemoryKind(static_cast<graph::MemoryKind>(kind)).str() + " " +
                       inUnits(bytes));
  if (footprint.communicatorBytes > 0)
    shares.push_back("communicators " + inUnits(footprint.communicatorBytes));
  if (footprint.offloadedBytes > 0)
    shares.push_back("offloaded to the same memory " + inUnits(footprint.offloadedBytes));
  uint64_t fixed = footprint.offloadedBytes;
  for (auto kind :
       {graph::MemoryKind::Weights, graph::MemoryKind::Gradients, graph::MemoryKind::Optimizer})
    fixed += use.byKind[static_cast<size_t>(kind)];
  std::string wayOut =
      mode == "full" ? "Lower micro_batch_size or seq_length, raise parallel.tp or parallel.cp"
                     : "Set recompute=auto, lower micro_batch_size or seq_length";
  if (options.parallel.ep > 1 && expertReserve != 1 && options.parallel.epReserve)
    wayOut = "Set parallel.ep_reserve=auto and recompute=auto, lower micro_batch_size";
  if (fixed > *options.memoryLimit)
    wayOut = "It is too large even without activations: share the model among more ranks "
             "(parallel.dp with parallel.zero=3, parallel.tp, parallel.pp, parallel.ep)";
  if (target.gpu && !options.offload.optimizer)
    wayOut += ", set offload=[optimizer]";
  else if (target.gpu && !options.offload.activations && fixed <= *options.memoryLimit)
    wayOut += ", set offload=[optimizer,activations]";
  if (footprint.communicatorBytes > *options.memoryLimit)
    wayOut = "The communicators alone exceed it: use fewer kinds of parallelism";
  if (options.lora && !options.lora->nf4 && fixed > *options.memoryLimit)
    wayOut += ", set lora.base=nf4";
  if (options.graph)
    wayOut += " (and print the graph again for another batch)";
  if (options.objective.task == models::Task::Generate)
    wayOut = "Lower --batch or --length, raise parallel.tp";
  throw InputError("the plan needs {} with recompute={}, but memory_limit is {}. It holds {}. "
                   "{}, or raise memory_limit",
                   inUnits(footprint.total()), mode, inUnits(*options.memoryLimit),
                   llvm::join(shares, ", "), wayOut);
}

} // namespace lfc
