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

/// The two nearest of `side` positions, each with its weight.
std::array<std::pair<Tensor, Tensor>, 2> neighboursOf(Tensor index, Tensor count, int64_t side,
                                                      bool alignsCorners) {
  auto scaled = [&](double start, double less) {
    return (index.widened() + start) * (static_cast<double>(side) - less) /
           atLeast(count.widened() + -less, 1);
  };
  Tensor position = alignsCorners ? scaled(0, 1) : atLeast(scaled(0.5, 0) + -0.5, 0);
  Tensor low = position.to(index.element()), beyond = position - low.widened();
  Tensor high = select(less(low, low.filled(side - 1)), low + 1, low);
  return {{{low, 1 - beyond}, {high, beyond}}};
}

int64_t patchBudget(const ModelBuilder &b, int64_t mergeSize, bool byDefault) {
  const Objective &objective = b.objective;
  int64_t perCell = mergeSize * mergeSize, most = perCell * b.getSeqLength();
  if (objective.task == Task::Generate)
    return llvm::alignTo(std::min(objective.patchBudget.value_or(0), most), perCell);
  int64_t budget =
      objective.patchBudget.value_or(objective.task == Task::Sft && byDefault ? most : 0);
  if (budget == Objective::mostPatches)
    budget = most;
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

/// Whether each token stands for a cell, along [batch, sequence, width].
Tensor isCell(ModelBuilder &b, int64_t width) {
  Tensor sources = b.tokenInput("token_cells");
  return less(sources.filled(-1), sources).alongRows(width);
}

/// [batch, sequence, hidden], with the row of `cells` at each token that stands for one.
Tensor atTokens(ModelBuilder &b, Tensor cells, const ImageFormat &format) {
  MicroBatch batch = b.microBatch();
  Shape shape(cells.shape());
  ExtentAttr own = batch.extent("patches", shape[1]);
  if (own)
    own = ExtentAttr::get(b.getContext(), own.getName(), shape[1],
                          format.mergeSize * format.mergeSize, 0, false);
  Tensor sources = batch.tokenInput("token_cells");
  Tensor targets = batch.sequenceInput("cell_tokens", {shape[0], shape[1]}, b.getI32Type(), own);
  shape[1] = b.batch.length;
  return b(MoveRowsOp::create(b, typeOf(cells).clone(shape), cells, sources, targets));
}

/// The same in generating, where the host has kept the features from `encode`.
Tensor fromHost(ModelBuilder &b, const ImageFormat &format, int64_t hidden, int64_t feature) {
  MicroBatch batch = b.microBatch();
  return batch
      .sequenceInput("cell_rows", {b.batch.batchSize, b.batch.length, format.width}, b.getF32Type(),
                     batch.extent("tokens", b.batch.length))
      .splitEvenly(2, format.width / hidden)[feature];
}

} // namespace

Tensor patchInput(ModelBuilder &b, StringRef name, int64_t patches, int64_t words, Type element) {
  MicroBatch batch = b.microBatch();
  return batch.sequenceInput(name, {b.batch.batchSize, patches, words}, element,
                             batch.extent("patches", patches));
}

ImageFormat readImageFormat(const ModelBuilder &b, Config &outer, int64_t patchSize,
                            int64_t imageToken, bool byDefault) {
  Config vision = outer.object("vision_config");
  const int64_t mergeSize = vision.integer("spatial_merge_size", 2, 1, 8);
  return {.patches = patchBudget(b, mergeSize, byDefault),
          .patchSize = vision.integer("patch_size", patchSize, 1, 64),
          .mergeSize = mergeSize,
          .imageToken = outer.integer("image_token_id", imageToken, 0, INT32_MAX),
          // M-RoPE's axes are the time, the row and the column.
          .rowSteps = {0, 1, 0},
          .columnSteps = {0, 0, 1}};
}

Patches::Patches(ModelBuilder &b, const ImageFormat &format) : b(b), format(format) {
  auto fields = fieldsOf(patchInput(b, "patch_places", format.patches, 4, b.getI32Type()));
  std::tie(rows, columns, heights, widths) = std::tuple(fields[0], fields[1], fields[2], fields[3]);
}

Tensor Patches::embed(const std::string &name, int64_t width, double stddev,
                      std::optional<int64_t> frames) const {
  b.setName(name);
  const int64_t area = format.patchSize * format.patchSize, batch = b.batch.batchSize;
  const Axis out{"hidden", width}, across{"pixels", format.patchSize};
  SmallVector<Axis> axes = {out, {"colors", colors}, across, across};
  Tensor patches = patchInput(b, "patches", format.patches, colors * area, b.getF32Type());
  if (frames) {
    axes.insert(axes.begin() + 2, {"frames", *frames});
    patches = patches.reshape({batch, format.patches, colors, area})
                  .broadcast({batch, format.patches, colors, *frames, area}, {0, 1, 2, 4})
                  .reshape({batch, format.patches, colors * *frames * area});
  }
  Tensor kernel = b.weight(name + ".weight", axes, {.stddev = stddev});
  return matmul(patches, kernel.reshape({width, patches.shape().back()}),
                {.transposeRhs = true, .bias = b.weight(name + ".bias", out, {})});
}

Tensor Patches::embedPositions(const std::string &name, int64_t side, int64_t width, double stddev,
                               bool alignsCorners) const {
  b.setName(name);
  Tensor table = b.weight(name + ".weight", {{"positions", side * side}, {"hidden", width}},
                          {.stddev = stddev});
  Tensor sum;
  auto across = neighboursOf(columns, widths, side, alignsCorners);
  for (auto [row, ofRow] : neighboursOf(rows, heights, side, alignsCorners))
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
  RopeFrequencies rope{.frequencies = each, .axes = SmallVector<int32_t>(count, 0)};
  rope.axes.append(count, 1);
  rope.frequencies.append(each);
  return {b, rope, /*interleaved=*/false, {rows, columns}};
}

SmallVector<Tensor, 3> gridPositions(ModelBuilder &b) {
  return fieldsOf(b.microBatch().tokenInput("grid_positions", 3));
}

Tensor joinCells(Tensor x, const ImageFormat &format) {
  const int64_t perCell = format.mergeSize * format.mergeSize;
  return x.reshape({x.shape()[0], format.patches / perCell, perCell * x.shape().back()});
}

Tensor projectCells(ModelBuilder &b, const std::string &name, Tensor x, int64_t width,
                    double stddev) {
  const Axis inner{"intermediate", x.shape().back()};
  x = activate(Activation::Gelu, linear(b, name + "1", x, "joined", inner, {stddev, true}));
  return linear(b, name + "2", x, inner.name, {"hidden", width}, {stddev, true});
}

Tensor addTower(LayerStack &stack, Decoder &decoder, const ImageFormat &format,
                function_ref<Features()> runTower) {
  ModelBuilder &b = stack.b;
  b.facts.images = format;
  if (b.mode == ModelBuilder::Mode::Encode)
    return concat(runTower(), 2);
  const Features features = b.objective.task == Task::Generate ? Features() : runTower();
  const int64_t hidden = stack.hidden;
  auto placed = [=, &b](int64_t index) {
    return features.empty() ? fromHost(b, format, hidden, index)
                            : atTokens(b, features[index], format);
  };
  decoder.afterEmbedding = [=, &b](Tensor x) { return select(isCell(b, hidden), placed(0), x); };
  if (const int64_t fed = format.width / hidden - 1; fed > 0)
    stack.afterLayer = [=, &b](const std::string &, Tensor x, int64_t layer) {
      return layer < fed ? x + keepWhere(isCell(b, hidden), placed(layer + 1)) : x;
    };
  return {};
}

} // namespace lfc::models
