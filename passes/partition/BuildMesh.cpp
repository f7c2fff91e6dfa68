#include "dialects/dist/Mesh.h"
#include "passes/Passes.h"
#include "passes/partition/Fit.h"

#include "llvm/ADT/StringSet.h"

#include <numeric>

using namespace mlir;
using namespace lfc::dist;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_BUILDMESH
#include "passes/Passes.h.inc"

namespace {

using Names = SmallVector<std::string>;

Names joined(Names first, const Names &second) {
  llvm::append_range(first, second);
  return first;
}

struct BuildMesh : impl::BuildMeshBase<BuildMesh> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    Parallelism parallel{.dp = dp,
                         .tp = tp,
                         .sequence = sequence,
                         .tpY = tpY,
                         .pp = pp,
                         .cp = cp,
                         .cpMode = cpMode,
                         .cpWindow = cpWindow,
                         .ep = ep};
    if (parallel.ranks() == 1 && ep == 1)
      return;
    ModelSizes model(module);
    parallel.layers.assign(pp, 0); // cut-stages checks these
    parallel.layers[0] = model.layers;
    if (std::string conflict = findConflict(parallel, model); !conflict.empty()) {
      module.emitError() << conflict;
      return signalPassFailure();
    }

    // Each degree that shares the heads has an axis that cuts the KV heads, while any are left, and
    // an axis along which they are copied.
    int64_t kvHeads = 0;
    for (auto [heads, own] : model.heads)
      kvHeads = std::gcd(kvHeads, own);
    for (auto [heads, groups, stateSize] : model.scans)
      kvHeads = std::gcd(kvHeads, groups);
    llvm::StringMap<int64_t> sizes = {{"pp", pp}};
    auto axis = [&](const std::string &name, int64_t size) {
      sizes[name] = size;
      return size > 1 ? Names{name} : Names();
    };
    auto forHeads = [&](const std::string &name, int64_t size) {
      int64_t cutting = std::gcd(kvHeads, size);
      kvHeads /= cutting;
      if (cutting == 1 || cutting == size)
        return std::pair(axis(name, size), cutting > 1 ? Names{name} : Names());
      Names outer = axis(name + "_kv", cutting);
      return std::pair(joined(outer, axis(name + "_q", size / cutting)), outer);
    };
    bool ring = cpMode == "ring";
    Names x, kv;
    std::tie(x, kv) = forHeads(tpY > 1 ? "tp_x" : "tp", tp / tpY);
    Names y = forHeads("tp_y", tpY).first;
    Names context = ring ? axis("cp", cp) : forHeads("cp", cp).first, data = axis("dp", dp);

    // The experts go to the nearest ranks, which have the fastest links. Of the tensor ranks they
    // take the outer ones, so that the others, which cut each expert, gather neighbouring tokens.
    int64_t unplaced = ep;
    llvm::StringSet<> sharesExperts;
    auto takeForExperts = [&](const std::string &name, bool outer) {
      int64_t size = sizes.at(name), taken = std::gcd(unplaced, size);
      unplaced /= taken;
      if (taken == 1)
        return;
      std::string own = taken == size ? name : axis(name + "_ep", taken).front();
      sharesExperts.insert(own);
      sizes[name] = taken == size ? size : size / taken;
      for (Names *names : {&x, &kv, &y, &context, &data})
        if (auto *place = llvm::find(*names, name); place != names->end() && own != name)
          names->insert(outer ? place : place + 1, own);
    };
    for (const std::string &name : joined(x, y))
      takeForExperts(name, true);
    for (Names others = joined(data, context); !others.empty(); others.pop_back())
      takeForExperts(others.back(), false);
    auto sharing = [&](Names names, bool experts) {
      llvm::erase_if(names,
                     [&](StringRef name) { return sharesExperts.contains(name) != experts; });
      return names;
    };

    auto b = OpBuilder::atBlockBegin(module.getBody());
    auto list = [&](const Names &names) {
      return b.getStrArrayAttr(llvm::to_vector_of<StringRef>(names));
    };
    // Ranks that are neighbours, and so have the fastest links, share the tensors.
    Names tensor = joined(x, y), all = joined(joined(joined({"pp"}, data), context), tensor);
    NamedAttrList layout;
    for (const auto &[name, axes] : std::initializer_list<std::pair<StringRef, Names>>{
             {"batch", data},
             {"sequence", sequence ? joined(context, x) : context},
             {"hidden", y},
             {"heads", x},
             {"kv_heads", kv},
             {"intermediate", x},
             {"experts", sharing(all, true)},
             {"routed_sequence", ep > 1 ? joined(context, sharing(tensor, true)) : Names()},
             {"expert_width", sharing(tensor, false)},
             {"vocabulary", tensor}})
      if (!axes.empty())
        layout.set(name, list(axes));
    MeshOp::create(
        b, module.getLoc(), list(all),
        llvm::map_to_vector(all, [&](const std::string &name) { return sizes.at(name); }),
        layout.getDictionary(&getContext()), list(ring ? tensor : joined(tensor, context)),
        ring && cp > 1 ? list(context) : nullptr, cpWindow, sequence && tp > 1);
  }
};

} // namespace
} // namespace lfc::passes
