#include "models/blocks/DeltaNet.h"

#include "models/blocks/Attention.h"
#include "models/blocks/ShortConvolution.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {
namespace {

/// The inverse within a chunk grows with its square, and the states between chunks shrink with it.
constexpr int64_t deltaRuleChunk = 64;

Tensor withLength(Tensor x, double length) {
  Tensor factor = ((x * x).rowSum() + 1e-6).apply<math::RsqrtOp>() * length;
  return x * factor.alongRows(x.shape().back());
}

Initializer decayRates(double least) {
  return {.distribution = Distribution::LogOfUniform, .bounds = {least, 16}};
}

} // namespace

DeltaNet::DeltaNet(const LayerStack &stack, std::string module, const DeltaNetSettings &settings)
    : Block(stack, std::move(module)), settings(settings),
      activation(readActivation(stack.config, "hidden_act", "silu")) {
  if (int64_t size = std::max(settings.keySize, settings.valueSize);
      settings.heads * size > Config::widest)
    throw ConfigError("linear attention has {0} heads of {1}, but may be at most {2} wide",
                      settings.heads, size, Config::widest);
}

Tensor DeltaNet::toHeads(const std::string &name, Tensor x, int64_t width, StringRef from) const {
  return linear(b, name, x, from, {"heads", width}, {stack.stddev});
}

Tensor DeltaNet::applyRule(ArrayRef<Tensor> convolved, Tensor steps, Tensor rates,
                           Tensor strengths) const {
  auto headsOf = [&](Tensor x, int64_t size) { return splitHeads(activate(activation, x), size); };
  const int64_t size = settings.keySize;
  Tensor query = withLength(headsOf(convolved[0], size), 1 / std::sqrt(size));
  Tensor key = withLength(headsOf(convolved[1], size), 1);
  Tensor value = headsOf(convolved[2], settings.valueSize);
  Tensor lengths = softplus(steps), logDecay = lengths * -rates.apply<math::ExpOp>();
  Tensor beta = strengths.apply<LogisticOp>();
  Tensor positions = b.separatesSequences() ? b.positions() : Tensor();
  return b(DeltaRuleOp::create(b, value.getType(), Type(), query, key, value, logDecay, beta,
                               positions, nullptr, nullptr, deltaRuleChunk)
               .getOutput());
}

Tensor DeltaNet::gatedNorm(const std::string &name, Tensor y, Tensor gate, Activation kind) const {
  Tensor normed = rmsNorm(b, name, y, "head_size", stack.norm.epsilon);
  return (normed * activate(kind, gate.reshape(y.shape()))).reshape(gate.shape());
}

SmallVector<Tensor> GatedDeltaNet::project(const std::string &name, Tensor x) const {
  const int64_t heads = settings.heads, groups = settings.keyHeads;
  const int64_t keys = groups * settings.keySize, values = heads * settings.valueSize;
  SmallVector<Tensor> parts;
  if (!interleaved) {
    parts = toHeads(name + ".in_proj_qkv", x, 2 * keys + values).split(2, {keys, keys, values});
    parts.append({toHeads(name + ".in_proj_z", x, values), toHeads(name + ".in_proj_b", x, heads),
                  toHeads(name + ".in_proj_a", x, heads)});
    return parts;
  }
  auto add = [&](const char *matrix, ArrayRef<int64_t> widths) {
    const int64_t width = llvm::sum_of(widths);
    auto shares = llvm::map_to_vector(widths, [&](int64_t each) { return each / groups; });
    for (auto [part, own] : llvm::zip_equal(
             splitHeads(toHeads(name + matrix, x, width), width / groups).split(3, shares), widths))
      parts.push_back(part.reshape({x.shape()[0], x.shape()[1], own}));
  };
  add(".in_proj_qkvz", {keys, keys, values, values});
  add(".in_proj_ba", {heads, heads});
  return parts;
}

Tensor GatedDeltaNet::forward(const std::string &name, Tensor x, int64_t /*layer*/) {
  auto parts = project(name, x);
  auto convolved = convolve(b, name + ".conv1d", ArrayRef(parts).take_front(3), "heads",
                            settings.kernelSize, {.stddev = stack.stddev}, /*bias=*/false);
  b.setName(name);
  const Axis heads{"heads", settings.heads};
  ArrayRef<int64_t> shape = parts[5].shape();
  Tensor steps = parts[5] + b.weight(name + ".dt_bias", heads, {.mean = 1}).forEachRow(shape);
  Tensor rates = b.weight(name + ".A_log", heads, decayRates(0.01)).forEachRow(shape);
  Tensor y = gatedNorm(name + ".norm", applyRule(convolved, steps, rates, parts[4]), parts[3],
                       Activation::Silu);
  return linear(b, name + ".out_proj", y, "heads", {"hidden", stack.hidden}, {stack.stddev});
}

Tensor KimiDeltaAttention::forward(const std::string &name, Tensor x, int64_t /*layer*/) {
  const int64_t size = settings.keySize, width = settings.heads * size;
  SmallVector<Tensor> convolved;
  for (const char *part : {".q", ".k", ".v"})
    convolved.push_back(convolve(b, name + part + "_conv1d",
                                 toHeads(name + part + "_proj", x, width), "heads",
                                 settings.kernelSize, {.stddev = stack.stddev}, /*bias=*/false)
                            .front());
  auto ofLowRank = [&](const char *part) {
    Tensor latent =
        linear(b, name + part + "_a_proj", x, "hidden", {"latent", size}, {stack.stddev});
    return toHeads(name + part + "_b_proj", latent, width, "latent");
  };
  Tensor strengths = toHeads(name + ".b_proj", x, settings.heads), steps = ofLowRank(".f");

  b.setName(name);
  Tensor bias = b.weight(name + ".dt_bias", Axis{"heads", width},
                         {.distribution = Distribution::Steps, .bounds = {1e-3, 0.1, 1e-4}});
  steps = splitHeads(steps + bias.forEachRow(steps.shape()), size);
  const Axis one{"scalar", 1};
  Tensor rates =
      b.weight(name + ".A_log", {one, one, {"heads", settings.heads}, one}, decayRates(1))
          .flattened()
          .broadcast(steps.shape(), 2);
  Tensor y = applyRule(convolved, steps, rates, strengths);
  y = gatedNorm(name + ".o_norm", y, ofLowRank(".g"), Activation::Sigmoid);
  return linear(b, name + ".o_proj", y, "heads", {"hidden", stack.hidden}, {stack.stddev});
}

} // namespace lfc::models
