#include "dialects/dist/Mesh.h"
#include "passes/Passes.h"
#include "passes/adapt/Chunks.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_ADDKVCACHE
#include "passes/Passes.h.inc"

namespace {

/// Where one task's tokens go in the caches.
struct Places {
  Places(GraphBuilder &b, Value tokens)
      : chunks(b, tokens), ids(chunks.batch.tokenInput("cache_places").flattened()) {
    constexpr int64_t queryWord = 2;
    Tensor word = b.iota({chunks.rows, originWords}, 1);
    origin = keepWhere(equal(word, word.filled(queryWord)), chunks.starts.alongRows(originWords));
  }

  /// For the ranks of `axes`, each of which has so many `heads`.
  Tensor originOfHeads(const dist::Mesh &mesh, const dist::Axes &axes, int64_t heads) const {
    if (axes.empty())
      return origin;
    constexpr int64_t headWord = 1;
    GraphBuilder &b = origin.getBuilder();
    Tensor word = b.iota(origin.shape(), 1);
    Tensor first = mesh.position(b, axes) * static_cast<double>(heads);
    return select(equal(word, word.filled(headWord)), first.forEachRow(origin.shape()), origin);
  }

  Chunks chunks;
  Tensor ids, origin;
};

struct AddKvCache : impl::AddKvCacheBase<AddKvCache> {
  using Base::Base;

  void runOnOperation() override {
    if (length == 0)
      return markAllAnalysesPreserved();
    ModuleOp module = getOperation();
    dist::Mesh mesh(module);
    SmallVector<StateOp> caches; // the tasks have the same attentions in the same order
    for (auto task : module.getOps<func::FuncOp>()) {
      GraphBuilder b(&getContext());
      std::optional<Places> places;
      size_t next = 0;
      for (AttentionOp op : llvm::to_vector(task.getOps<AttentionOp>())) {
        AttentionAttr own = op.getSettings();
        if (!own.getCausal()) // it has all its keys at once
          continue;
        b.setInsertionPoint(op);
        b.actFor(op);
        if (!places)
          places.emplace(b, op.getQuery());
        const Chunks &chunks = places->chunks;
        auto remember = [&](Value fresh) {
          ArrayRef<int64_t> shape = shapeOf(fresh);
          int64_t entries = chunks.rows * length, width = shape[2] * shape[3];
          if (next == caches.size())
            caches.push_back(b.declareState(module, "cache." + Twine(next), entries * width,
                                            typeOf(fresh).getElementType(), MemoryKind::Other));
          Tensor old = b.read(caches[next], 0, {entries, width});
          Tensor rows = b(fresh).reshape({shape[0] * shape[1], width});
          Tensor all = b(ScatterOp::create(b, old.getType(), old, places->ids, rows));
          b.write(caches[next++], 0, all);
          return all.reshape({chunks.rows, length, shape[2], shape[3]});
        };
        Tensor keys = remember(op.getKey()), values = remember(op.getValue());
        auto block = op->getAttrOfType<dist::ShardingAttr>(dist::blockOfKey);
        dist::Axes axes =
            block && own.getAlibi() ? mesh.shardingOf(block).dimensions[2] : dist::Axes();
        Tensor query = chunks.byRow(b(op.getQuery()));
        int64_t heads = query.shape()[2];
        Tensor origin = places->originOfHeads(mesh, axes, heads);
        auto cached = AttentionOp::create(
            b, typeOf(query).clone({chunks.rows, chunks.width, heads, values.shape()[3]}),
            op.getLse().getType().clone({chunks.rows, heads, chunks.width}), query, keys, values,
            nullptr, origin, nullptr,
            AttentionAttr::get(&getContext(), own.getScale(), true, own.getWindow(), nullptr,
                               heads * mesh.sizeOf(axes), length, own.getSoftcap(), own.getAlibi(),
                               0));
        op.getOutput().replaceAllUsesWith(chunks.byToken(b(cached.getOutput())));
        op.erase();
      }
    }
  }
};

} // namespace
} // namespace lfc::passes
