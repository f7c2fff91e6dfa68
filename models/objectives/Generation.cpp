#include "models/objectives/LmHead.h"
#include "models/objectives/Objectives.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {

void addGenerationOutputs(ModelBuilder &b, const ModelOutput &model) {
  Tensor hidden = model.hidden;
  if (b.mode == ModelBuilder::Mode::Encode)
    return b.report("cells", hidden);
  const LmHead head(b, model);
  if (b.mode == ModelBuilder::Mode::Score) {
    Tensor logits = head.logits(hidden);
    int64_t size = logits.shape().back();
    Tensor isTarget = equal(b.iota(logits.shape(), 2), b.tokenInput("targets").alongRows(size));
    Tensor below = logits - logits.reduce(ReduceKind::Max, 2).alongRows(size);
    Tensor picked = keepWhere(isTarget, below).rowSum();
    b.report("shortfalls", -picked);
    b.report("log_probabilities",
             picked - below.apply<math::ExpOp>().rowSum().apply<math::LogOp>());
  }
  Tensor last = hidden.reshape({rowsOf(hidden.shape()), hidden.shape().back()});
  if (int64_t sequences = b.batch.slots; sequences > 0)
    last = rowsAt(last, b.input("last_tokens", sequences, b.getI32Type()));
  b.report("logits", head.logits(last));
}

} // namespace lfc::models
