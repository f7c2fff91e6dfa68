#include "models/blocks/Images.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {
namespace {

constexpr int64_t colors = 3;

/// The words of [batch, sequence, words], taken apart.
SmallVector<Tensor, 3> fieldsOf(Tensor input) {
  auto fields = input.splitEvenly(2, input.shape()[2]);
  for (Tensor &field : fields)
    field = field.reshape(input.shape().drop_back());
  return fields;
}

/// The two nearest of `side` positions, each with its weight. The centres of the patches and of the
/// positions are aligned, as PaddleOCR-VL was trained; transformers aligns the corners.
std::array<std::pair<Tensor, Tensor>, 2> neighboursOf(Tensor index, Tensor count, int64_t side) {
  Tensor centre = (index.widened() + 0.5) * static_cast<double>(side) / atLeast(count.widened(), 1);
  Tensor position = atLeast(centre + -0.5, 0);
  Tensor low = position.to(index.element()), beyond = position - low.widened();
  Tensor high = select(less(low, low.filled(side - 1)), low + 1, low);
  return {{{low, 1 - beyond}, {high, beyond}}};
}

} // namespace

Tensor patchInput(ModelBuilder &b, StringRef name, int64_t patches, int64_t words, Type element) {
  MicroBatch batch = b.microBatch();
  return batch.sequenceInput(name, {b.batch.batchSize, patches, words}, element,
                             batch.extent("patches", patches));
}

int64_t patchBudget(const ModelBuilder &b, int64_t mergeSize) {
  const Objective &objective = b.objective;
  int64_t perCell = mergeSize * mergeSize, most = perCell * b.getSeqLength();
  if (objective.task == Task::Generate)
    return llvm::alignTo(std::min(objective.patchBudget.value_or(0), most), perCell);
  int64_t budget = objective.patchBudget.value_or(objective.task == Task::Sft ? most : 0);
  if (budget > 0 && objective.task != Task::Sft)
    throw ConfigError("data.patch_budget is {0}, but only task=sft takes images; leave the key out",
                      budget);
  if (budget % perCell != 0 || budget > most)
    throw ConfigError(
        "data.patch_budget is {0}, but a token stands for {1} patches, so it must be a "
        "multiple of that, and at most {2} with this seq_length",
        budget, perCell, most);
  return budget;
}

Patches::Patches(ModelBuilder &b, const ImageFormat &format) : b(b), format(format) {
  auto fields = fieldsOf(patchInput(b, "patch_places", format.patches, 4, b.getI32Type()));
  std::tie(rows, columns, heights, widths) = std::tuple(fields[0], fields[1], fields[2], fields[3]);
}

Tensor Patches::embed(const std::string &name, int64_t width, double stddev) const {
  b.setName(name);
  int64_t pixels = colors * format.patchSize * format.patchSize;
  Axis out{"hidden", width}, across{"pixels", format.patchSize};
  Tensor kernel =
      b.weight(name + ".weight", {out, {"colors", colors}, across, across}, {.stddev = stddev});
  Tensor patches = patchInput(b, "patches", format.patches, pixels, b.getF32Type());
  return matmul(patches, kernel.reshape({width, pixels}),
                {.transposeRhs = true, .bias = b.weight(name + ".bias", out, {})});
}

Tensor Patches::embedPositions(const std::string &name, int64_t side, int64_t width,
                               double stddev) const {
  b.setName(name);
  Tensor table = b.weight(name + ".weight", {{"positions", side * side}, {"hidden", width}},
                          {.stddev = stddev});
  Tensor sum;
  auto across = neighboursOf(columns, widths, side);
  for (auto [row, ofRow] : neighboursOf(rows, heights, side))
    for (auto [column, ofColumn] : across) {
      Tensor term = rowsAt(table, row * static_cast<double>(side) + column) *
                    (ofRow * ofColumn).alongRows(width);
      sum = sum ? sum + term : term;
    }
  return sum;
}

Rotary Patches::rotary(int64_t headSize, double theta) const {
  if (headSize % 4 != 0)
    throw ConfigError("vision_config gives heads of {0}, but RoPE over rows and columns needs a "
                      "multiple of 4; change its num_attention_heads",
                      headSize);
  int64_t count = headSize / 4;
  SmallVector<float> each = fallingFrequencies(static_cast<float>(theta), count);
  RopeFrequencies rope{.frequencies = each, .sections = {count, count}};
  rope.frequencies.append(each);
  return {b, rope, /*interleaved=*/false, {rows, columns}};
}

SmallVector<Tensor, 3> gridPositions(ModelBuilder &b) {
  return fieldsOf(b.microBatch().tokenInput("grid_positions", 3));
}

Tensor placeCells(ModelBuilder &b, Tensor embedded, Tensor cells, int64_t patchesPerCell) {
  MicroBatch batch = b.microBatch();
  Tensor sources = batch.tokenInput("token_cells"), placed;
  if (cells) {
    int64_t count = cells.shape()[1];
    ExtentAttr own = batch.extent("patches", count);
    if (own)
      own = ExtentAttr::get(b.getContext(), own.getName(), count, patchesPerCell, 0, false);
    placed = b(MoveRowsOp::create(
        b, embedded.getType(), cells, sources,
        batch.sequenceInput("cell_tokens", cells.shape().drop_back(), b.getI32Type(), own)));
  } else {
    placed = batch.sequenceInput("cell_rows", embedded.shape(), b.getF32Type(),
                                 batch.extent("tokens", embedded.shape()[1]));
  }
  return select(less(sources, sources.filled(0)).alongRows(embedded.shape().back()), embedded,
                placed);
}

} // namespace lfc::models
