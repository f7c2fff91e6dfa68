#include "passes/Passes.h"
#include "passes/optimizer/Storage.h"

using namespace mlir;
using namespace lfc::dist;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_FINISHSUMS
#include "passes/Passes.h.inc"

namespace {

bool writes(exec::EntryOp entry, StateOp state, const SymbolTable &symbols) {
  llvm::SmallDenseSet<StringAttr> tasks;
  for (auto step : entry.getOps<exec::StepOp>())
    if (step.getAction() == exec::Action::Run)
      tasks.insert(step.getSubjectAttr().getAttr());
  return llvm::any_of(tasks, [&](StringAttr task) {
    return llvm::any_of(symbols.lookup<func::FuncOp>(task).getOps<WriteOp>(),
                        [&](WriteOp write) { return write.getState() == state.getSymName(); });
  });
}

struct FinishSums : impl::FinishSumsBase<FinishSums> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    Storage storage(module);
    ChannelAttr everyone = storage.mesh.everyone();
    if (everyone.getMembers() == 1)
      return;
    SymbolTable symbols(module);
    auto outputs = llvm::filter_to_vector(module.getOps<StateOp>(),
                                          [](StateOp state) { return state.getOutput(); });
    auto entries = llvm::to_vector(module.getOps<exec::EntryOp>());
    auto isWrittenIn = [&](StringRef name, StateOp state) {
      return llvm::any_of(entries, [&](exec::EntryOp entry) {
        return entry.getName() == name && writes(entry, state, symbols);
      });
    };

    struct Sum {
      StateOp state;
      ChannelAttr channel;
      bool hasTerm; ///< on this rank
    };
    SmallVector<SmallVector<Sum>> sumsOfEntries;
    for (exec::EntryOp entry : entries) {
      SmallVector<Sum> &sums = sumsOfEntries.emplace_back();
      for (GroupOp group : storage.groupsOn(entry.getRank()))
        if (StateOp gradients =
                group.getGradientsAttr() ? storage.state(group.getGradientsAttr()) : nullptr;
            gradients && group.getRanks().size() > 1 && isWrittenIn(entry.getName(), gradients))
          sums.push_back({gradients, storage.mesh.channel("gradients", {}, group.getRanks()),
                          writes(entry, gradients, symbols)});
      for (StateOp output : outputs)
        if (isWrittenIn(entry.getName(), output))
          sums.push_back({output, everyone, writes(entry, output, symbols)});
    }
    for (auto [entry, sums] : llvm::zip_equal(entries, sumsOfEntries)) {
      GraphBuilder b(&getContext());
      b.setName("totals");
      beginTaskIn(b, module, entry.getName(), entry.getRank(), (entry.getName() + ".totals").str());
      for (auto [state, channel, hasTerm] : sums) {
        Tensor term =
            hasTerm ? b.read(state, 0, state.getType().getShape()) : b.constant(state.getType(), 0);
        b.write(state, 0, collective(CollectiveKind::AllReduce, term, channel));
      }
    }
  }
};

} // namespace
} // namespace lfc::passes
