#include "dialects/dist/Mesh.h"
#include "dialects/graph/DecodeState.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_ADDKVCACHE
#define GEN_PASS_DEF_ADDRECURRENTSTATE
#include "passes/Passes.h.inc"

namespace {

struct AddKvCache : impl::AddKvCacheBase<AddKvCache> {
  using Base::Base;

  void runOnOperation() override {
    if (length == 0)
      return markAllAnalysesPreserved();
    DecodeState::addTo(getOperation(), DecodeKind::KvCache, dist::Mesh(getOperation()), length);
  }
};

struct AddRecurrentState : impl::AddRecurrentStateBase<AddRecurrentState> {
  using Base::Base;

  void runOnOperation() override {
    if (!generates)
      return markAllAnalysesPreserved();
    DecodeState::addTo(getOperation(), DecodeKind::Recurrent, dist::Mesh(getOperation()));
  }
};

} // namespace
} // namespace lfc::passes
