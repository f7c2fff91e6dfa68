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
    DecodeState::addTo(getOperation(), DecodeKind::KvCache, dist::Mesh(getOperation()), rings);
  }
};

struct AddRecurrentState : impl::AddRecurrentStateBase<AddRecurrentState> {
  void runOnOperation() override {
    DecodeState::addTo(getOperation(), DecodeKind::Recurrent, dist::Mesh(getOperation()));
  }
};

} // namespace
} // namespace lfc::passes
