#include "dialects/graph/GraphBuilder.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_ADDCACHETASKS
#include "passes/Passes.h.inc"

namespace {

/// A state as [sequences x rowsEach, size].
struct Cache {
  StateOp state;
  int64_t rowsEach, size;
};

void copyChunk(GraphBuilder &b, const Cache &cache, int64_t sequences, int64_t chunk) {
  const int64_t width = std::min(chunk, cache.rowsEach);
  auto input = [&](StringRef name) {
    return b.input(name, sequences, b.getI32Type()).alongRows(width);
  };
  Tensor step = b.iota({sequences, width}, 1), isCopied = less(step, input("counts"));
  Tensor row = keepWhere(isCopied, remainder(input("starts") + step, cache.rowsEach));
  auto rowsOf = [&](Tensor sequence) {
    return sequence * static_cast<double>(cache.rowsEach) + row;
  };
  Tensor places = select(isCopied, rowsOf(b.iota(step.shape(), 0)), row.filled(-1));
  Tensor old = b.read(cache.state, 0, {sequences * cache.rowsEach, cache.size});
  Tensor rows = rowsAt(old, rowsOf(input("sources")).flattened());
  b.write(cache.state, 0, b(ScatterOp::create(b, old.getType(), old, places.flattened(), rows)));
}

struct AddCacheTasks : impl::AddCacheTasksBase<AddCacheTasks> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    SymbolTable symbols(module);
    auto prefill = symbols.lookup<func::FuncOp>("prefill");
    if (!prefill)
      return markAllAnalysesPreserved();
    auto batch = prefill->getAttrOfType<BatchAttr>(batchKey);
    const int64_t sequences = batch.getSlots();
    int64_t chunk = 1, limit = batch.getSequence();
    SmallVector<Cache> caches;
    for (auto input : prefill.getOps<InputOp>())
      if (input.getName() == "sequence_tokens")
        chunk = shapeOf(input)[1];
    for (auto read : prefill.getOps<ReadOp>()) {
      caches.push_back({symbols.lookup<StateOp>(read.getState()), shapeOf(read)[0] / sequences,
                        ShapedType::getNumElements(shapeOf(read).drop_front())});
      limit = std::min(limit, caches.back().rowsEach);
    }

    GraphBuilder b(&getContext());
    if (limit < batch.getSequence())
      module->setDiscardableAttr(rewindLimitKey, b.getI64IntegerAttr(limit));
    auto addTask = [&](StringRef name, function_ref<void(const Cache &)> treat) {
      b.setName(name);
      b.beginTask(module, name)->setDiscardableAttr(batchKey, batch);
      llvm::for_each(caches, treat);
    };
    addTask("copy_cache", [&](const Cache &cache) { copyChunk(b, cache, sequences, chunk); });
    if (symbols.lookup("train"))
      addTask("clear_cache",
              [&](Cache cache) { b.write(cache.state, 0, b.constant(cache.state.getType(), 0)); });
  }
};

} // namespace
} // namespace lfc::passes
