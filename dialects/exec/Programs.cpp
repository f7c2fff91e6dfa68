#include "dialects/exec/Exec.h"

#include "mlir/IR/Builders.h"

#include <set>

using namespace mlir;

namespace lfc::exec {

constexpr StringLiteral fallbacksKey = "exec.fallbacks";

SmallVector<Program, 1> programsOf(ModuleOp module) {
  SmallVector<Program, 1> programs(1);
  DenseMap<StringAttr, std::set<int64_t>> users;
  for (auto entry : module.getOps<EntryOp>()) {
    programs.resize(std::max<size_t>(programs.size(), entry.getRank() + 1));
    programs[entry.getRank()].entries.push_back(entry);
    for (auto step : entry.getOps<StepOp>()) {
      users[step.getSubjectAttr().getAttr()].insert(entry.getRank());
      if (entry.getName() == "train" || entry.getName() == "evaluate")
        programs[entry.getRank()].training.insert(step.getSubjectAttr().getAttr());
    }
  }
  auto ranksOf = [&](auto symbol) {
    std::set<int64_t> ranks = users.lookup(symbol.getSymNameAttr());
    return ranks.empty() ? std::set<int64_t>{0} : ranks;
  };

  for (auto task : module.getOps<func::FuncOp>())
    for (int64_t rank : ranksOf(task)) {
      programs[rank].tasks.push_back(task);
      for (auto address : task.getOps<AddressOp>())
        users[address.getBufferAttr().getAttr()].insert(rank);
    }
  for (auto transfer : module.getOps<TransferOp>())
    for (int64_t rank : ranksOf(transfer)) {
      programs[rank].transfers.push_back(transfer);
      users[transfer.getEnd(rank).getAttr()].insert(rank);
    }
  for (auto buffer : module.getOps<BufferOp>()) {
    bool everywhere = buffer.getInput() || buffer.getOutput() || buffer.getValue();
    std::set<int64_t> ranks = ranksOf(buffer);
    for (auto [rank, program] : llvm::enumerate(programs))
      if (everywhere || ranks.contains(rank))
        program.buffers.push_back(buffer);
  }
  return programs;
}

EntryOp entryOf(ModuleOp module, StringRef name, int64_t rank) {
  for (auto entry : module.getOps<EntryOp>())
    if (entry.getName() == name && entry.getRank() == rank)
      return entry;
  auto builder = OpBuilder::atBlockEnd(module.getBody());
  auto entry = EntryOp::create(builder, module.getLoc(), name, rank);
  entry.getSteps().emplaceBlock();
  return entry;
}

void appendStep(EntryOp entry, Action action, Operation *subject, int64_t microBatch) {
  auto builder = OpBuilder::atBlockEnd(entry.getBody());
  StepOp::create(builder, entry.getLoc(), action, SymbolTable::getSymbolName(subject), microBatch);
}

SmallVector<StringRef> fallbacksOf(ModuleOp module) {
  auto sentences = module->getAttrOfType<ArrayAttr>(fallbacksKey);
  return sentences ? llvm::to_vector(sentences.getAsValueRange<StringAttr>())
                   : SmallVector<StringRef>();
}

void noteFallback(ModuleOp module, const Twine &sentence) {
  SmallVector<StringRef> sentences = fallbacksOf(module);
  std::string text = sentence.str();
  if (llvm::is_contained(sentences, text))
    return;
  sentences.push_back(text);
  module->setAttr(fallbacksKey, Builder(module.getContext()).getStrArrayAttr(sentences));
}

} // namespace lfc::exec
