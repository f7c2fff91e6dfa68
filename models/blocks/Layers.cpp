#include "models/blocks/Layers.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {

Tensor linear(ModelBuilder &b, const std::string &name, Tensor x, StringRef inAxis, Axis out,
              const LinearSettings &settings) {
  b.setName(name);
  std::array<Axis, 2> axes = {out, Axis{inAxis, x.shape().back()}};
  if (settings.inputMajor)
    std::swap(axes[0], axes[1]);
  Tensor weight = b.weight(name + ".weight", axes, {.stddev = settings.stddev});
  Value bias = settings.bias ? b.weight(name + ".bias", out, {}) : Value();
  return matmul(x, weight,
                {.transposeRhs = !settings.inputMajor, .bias = bias, .exact = settings.exact});
}

SmallVector<Tensor, 3> Norm::inParts(ModelBuilder &b, const std::string &name, Tensor x,
                                     StringRef axis, int64_t count) const {
  b.setName(name);
  Axis features{axis, x.shape().back()};
  auto parts = x.splitEvenly(x.rank() - 1, count);
  auto meanOf = [&](function_ref<Tensor(Tensor)> term) {
    Tensor sum = term(parts.front());
    for (Tensor part : llvm::drop_begin(parts))
      sum = sum + term(part);
    return sum.rowSum() * (1.0 / features.size);
  };
  if (kind == Kind::Layer) {
    Tensor mean = meanOf([](Tensor part) { return part; }).alongRows(features.size / count);
    for (Tensor &part : parts)
      part = part - mean;
  }
  SmallVector<Tensor, 3> scales(count);
  if (!parameter.empty())
    scales =
        b.weight(name + parameter, features, {.mean = kind == Kind::ZeroCenteredRms ? 0.0 : 1.0})
            .splitEvenly(0, count);
  Tensor factor = (meanOf([](Tensor part) { return part * part; }) + epsilon)
                      .apply<math::RsqrtOp>()
                      .alongRows(features.size / count);
  for (auto [part, scale] : llvm::zip_equal(parts, scales)) {
    part = part * factor;
    if (!scale)
      continue;
    Tensor each = scale.forEachRow(part.shape());
    part = part * (kind == Kind::ZeroCenteredRms ? each + 1 : each);
  }
  if (kind == Kind::Layer)
    for (auto [part, bias] :
         llvm::zip_equal(parts, b.weight(name + ".bias", features, {}).splitEvenly(0, count)))
      part = part + bias.forEachRow(part.shape());
  return parts;
}

Activation readActivation(Config &config, StringRef key, StringRef fallback) {
  using enum Activation;
  constexpr std::array<std::pair<StringLiteral, Activation>, 10> activations = {{
      {"gelu", Gelu},
      {"gelu_fast", TanhGelu},
      {"gelu_new", TanhGelu},
      {"gelu_pytorch_tanh", TanhGelu},
      {"quick_gelu", QuickGelu},
      {"relu", Relu},
      {"relu2", SquaredRelu},
      {"sigmoid", Sigmoid},
      {"silu", Silu},
      {"swish", Silu},
  }};
  auto names = llvm::to_vector_of<StringRef>(llvm::make_first_range(activations));
  return activations[llvm::find(names, config.choice(key, fallback, names)) - names.begin()].second;
}

/// Time steps are small, so what the sum with 1 rounds away is added back.
Tensor softplus(Tensor x) {
  Tensor isNegative = less(x, x.filled(0));
  Tensor small = select(isNegative, x, -x).apply<math::ExpOp>(), sum = small + 1;
  Tensor lost = ((small - (sum + -1)) / sum).apply<DetachOp>();
  Tensor rest = sum.apply<math::LogOp>() + lost;
  return select(isNegative, rest, x + rest);
}

Tensor dropout(ModelBuilder &b, const std::string &name, Tensor x, double probability) {
  if (probability == 0 || !b.isStochastic())
    return x;
  b.setName(name);
  Tensor uniform = b.microBatch().random(b.randomState("hidden_dropout", name), x.shape());
  Tensor dropped = less(uniform, x.filled(probability));
  Tensor kept = x * (1 / (1 - probability));
  return select(dropped, x.filled(0), kept);
}

Tensor boundary(ModelBuilder &b, Tensor x, bool exact) {
  SmallVector<StringRef> axes = {"batch", "sequence", "hidden"};
  if (x.rank() == 4)
    axes.insert(axes.end() - 1, "streams");
  return b(BoundaryOp::create(b, x, b.getStrArrayAttr(axes), exact));
}

void requirePositions(const ModelBuilder &b, int64_t count) {
  if (b.getSeqLength() > count)
    throw ConfigError("{2} is {0}, but this model has learned only {1} positions; set {2} to {1} "
                      "or less",
                      b.getSeqLength(), count,
                      b.objective.task == Task::Generate ? "--length" : "seq_length");
}

Embedding embed(ModelBuilder &b, const std::string &name, Tensor ids, Axis entries, Axis width,
                const Initializer &initializer) {
  b.setName(name);
  Tensor table = b.weight(name + ".weight", {entries, width}, initializer);
  return {table, rowsAt(table, ids, initializer.zeroRow)};
}

} // namespace lfc::models
