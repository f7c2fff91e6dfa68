#include "tools/lib/compiler/Excerpt.h"

#include "tools/lib/compiler/PlanSearch.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc {

void keepOnlyLayers(ModuleOp model, const std::set<int64_t> &layers) {
  auto tasks = llvm::to_vector(model.getOps<func::FuncOp>());
  for (func::FuncOp other : llvm::drop_begin(tasks))
    other.erase();
  Block &graph = tasks.front().front();
  auto goes = [&](Operation *op) { return layerOf(op) && !layers.contains(*layerOf(op)); };
  Value stream;
  for (auto boundary : graph.getOps<BoundaryOp>())
    if (goes(boundary) && stream && stream.getType() == boundary.getType())
      boundary.replaceAllUsesWith(stream);
    else
      stream = boundary;
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(graph)))
    if (goes(&op) && op.use_empty())
      op.erase();
  DenseSet<StringRef> used;
  for (auto weight : graph.getOps<WeightOp>())
    used.insert(weight.getParameter());
  for (auto parameter : llvm::make_early_inc_range(model.getOps<ParameterOp>()))
    if (!used.contains(parameter.getSymName()))
      parameter.erase();
}

StageBytes stageBytesOf(const exec::Program &program, const codegen::Target &target) {
  // The parts that use each buffer. A task counts as its first.
  DenseMap<StringRef, std::set<size_t>> users;
  for (func::FuncOp task : program.tasks)
    if (auto parts = task->getAttrOfType<StringAttr>(dist::partsKey))
      task.walk([&](exec::AddressOp address) {
        users[address.getBuffer()].insert(StringRef("FIW").find(parts.getValue().front()));
      });

  Footprint whole(program, target);
  exec::Program alone = program;
  alone.transfers.clear();
  uint64_t communicators = Footprint(alone, target).communicatorBytes;
  StageBytes bytes{.states = double(whole.offloadedBytes),
                   .temporaries = double(whole.arena.arenaBytes),
                   .communicators = double(communicators),
                   .links = double(whole.communicatorBytes - communicators)};
  for (exec::BufferOp buffer : program.buffers) {
    if (buffer.getHost())
      continue;
    bytes.temporaries -= double(buffer.getTotalBytes());
    if (const std::set<size_t> &parts = users[buffer.getSymName()];
        buffer.getKind() == MemoryKind::Activations && parts.size() > 1)
      bytes.handedOver[*parts.begin() + *parts.rbegin() - 1] += double(buffer.getBytes());
    else
      bytes.states += double(buffer.getTotalBytes());
  }
  return bytes;
}

} // namespace lfc
