#include "dialects/exec/Exec.h"

#include "mlir/IR/Builders.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace lfc::exec {

constexpr StringLiteral replacementKey = "exec.replacement";

Replacement replacementOf(Operation *command) {
  auto mark = command->getAttrOfType<StringAttr>(replacementKey);
  return !mark                 ? Replacement::None
         : mark == "preferred" ? Replacement::Preferred
                               : Replacement::Candidate;
}

void setReplacement(Operation *command, Replacement replacement) {
  if (replacement == Replacement::None)
    command->removeDiscardableAttr(replacementKey);
  else
    command->setDiscardableAttr(
        replacementKey,
        StringAttr::get(command->getContext(),
                        replacement == Replacement::Preferred ? "preferred" : "candidate"));
}

Operation *mainCommandOf(ArrayRef<Operation *> commands) {
  auto matmul = llvm::find_if(llvm::reverse(commands), llvm::IsaPred<GemmOp, GroupedGemmOp>);
  return matmul == commands.rend() ? commands.front() : *matmul;
}

ReplaceableOp wrapCommands(ArrayRef<Operation *> commands, StringRef kind, Attribute settings) {
  Operation *main = mainCommandOf(commands);
  OpBuilder builder(commands.back());
  auto wrapper = ReplaceableOp::create(builder, main->getLoc(), kind, settings, nullptr);
  wrapper->setDiscardableAttrs(main->getDiscardableAttrDictionary());
  Block &body = wrapper.getCommands().emplaceBlock();
  for (Operation *command : commands)
    command->moveBefore(&body, body.end());
  return wrapper;
}

void unwrapCommands(ReplaceableOp wrapper) {
  wrapper->getBlock()->getOperations().splice(wrapper->getIterator(),
                                              wrapper.getBody()->getOperations());
  wrapper.erase();
}

SmallVector<Operation *> partsOf(Operation *command) {
  if (auto wrapper = dyn_cast<ReplaceableOp>(command))
    return llvm::to_vector(llvm::make_pointer_range(*wrapper.getBody()));
  return {command};
}

// Any other user of the allocation must come earlier and overlap the view, so that no pass may move
// it past the wrapper.
bool isInternal(ReplaceableOp wrapper, Value view) {
  Access own = accessTo(view, false);
  if (!own.base.getDefiningOp<AllocOp>() ||
      llvm::none_of(accessesOf(wrapper),
                    [&](const Access &each) { return each.conflictsWith(own); }))
    return false;
  for (Operation *other : own.base.getUsers()) {
    if (!isa<ViewOp>(other))
      continue;
    bool overlaps = accessTo(other->getResult(0), true).conflictsWith(own);
    for (Operation *user : other->getUsers()) {
      if (isa<ReplaceableOp>(user->getParentOp()))
        user = user->getParentOp();
      if (user != wrapper &&
          !(overlaps && user->getBlock() == wrapper->getBlock() && user->isBeforeInBlock(wrapper)))
        return false;
    }
  }
  return true;
}

std::string extentInputName(graph::ExtentAttr extent) {
  return llvm::formatv("input.extent.{0}.{1}.{2}.{3}{4}", extent.getName().getValue(),
                       extent.getUnit(), extent.getFirst(), extent.getSize(),
                       extent.getSecond() ? ".second" : "");
}

} // namespace lfc::exec
