#include "passes/optimizer/Storage.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

StateOp Storage::output(GraphBuilder &builder, OutputKind kind) {
  StringRef name = stringifyOutputKind(kind);
  if (auto known = symbols.lookup<StateOp>(name))
    return known;
  StateOp state = builder.declareState(module, name, 1, builder.getF32Type(), MemoryKind::Other);
  state.setOutput(kind);
  symbols.insert(state);
  return state;
}

LogicalResult Storage::checkGrouped() {
  for (auto parameter : module.getOps<ParameterOp>())
    if (!parameter.getGroupAttr())
      return parameter.emitOpError() << "has no group; run group-parameters first";
  return success();
}

void appendToEntry(ModuleOp module, StringRef name, func::FuncOp task,
                   ArrayRef<int64_t> microBatches) {
  SmallVector<Attribute> tasks;
  SmallVector<int64_t> numbers;
  for (auto entry : llvm::make_early_inc_range(module.getOps<exec::EntryOp>())) {
    if (entry.getName() != name)
      continue;
    llvm::append_range(tasks, entry.getTasks());
    llvm::append_range(numbers, entry.getMicroBatches());
    entry.erase();
  }
  tasks.append(microBatches.size(), FlatSymbolRefAttr::get(task));
  llvm::append_range(numbers, microBatches);
  auto builder = OpBuilder::atBlockEnd(module.getBody());
  exec::EntryOp::create(builder, module.getLoc(), name, builder.getArrayAttr(tasks), numbers);
}

} // namespace lfc::passes
