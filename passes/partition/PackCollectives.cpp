#include "dialects/dist/Mesh.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::dist;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_PACKCOLLECTIVES
#include "passes/Passes.h.inc"

namespace {

/// Swaps the outer two dimensions of `x` read as [first, second, rest].
Tensor swapped(Tensor x, int64_t first, int64_t second) {
  if (first == 1 || second == 1)
    return x;
  int64_t rest = typeOf(x).getNumElements() / first / second;
  return x.reshape({first, second, rest})
      .broadcast({second, first, rest}, {1, 0, 2})
      .apply<CopyOp>();
}

struct PackCollectives : impl::PackCollectivesBase<PackCollectives> {
  void runOnOperation() override {
    for (CollectiveOp op : llvm::to_vector(getOperation().getOps<CollectiveOp>())) {
      CollectiveKind kind = op.getKind();
      // A message for each sequence is cheaper than a copy; one for each token is not.
      if (kind == CollectiveKind::AllToAll ? op.getJoined() == op.getDealt()
                                           : std::max(op.getJoined(), op.getDealt()) <= 1)
        continue;
      GraphBuilder b(op);
      int64_t members = op.getChannel().getMembers();
      Tensor x = b(op.getInput());
      if (deals(kind))
        x = swapped(x, rowsBefore(x.shape(), op.getDealt()), members);
      x = collective(kind, x.flattened(), op.getChannel());
      if (joins(kind))
        x = swapped(x, members, rowsBefore(op.getType().getShape(), op.getJoined()));
      op.getResult().replaceAllUsesWith(x.reshape(op.getType().getShape()));
      op.erase();
    }
  }
};

} // namespace
} // namespace lfc::passes
