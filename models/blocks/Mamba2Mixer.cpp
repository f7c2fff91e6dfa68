#include "models/blocks/Mamba2Mixer.h"

#include "models/blocks/ShortConvolution.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {
namespace {

/// A longer chunk costs more within itself than it saves between chunks.
constexpr int64_t longestChunk = 128;

Tensor clamped(Tensor steps, std::pair<double, double> limits) {
  if (limits.first > 0)
    steps = atLeast(steps, limits.first);
  if (std::isinf(static_cast<float>(limits.second)))
    return steps;
  Tensor most = steps.filled(limits.second);
  return select(less(most, steps), most, steps);
}

/// As PyTorch starts a layer with so many inputs.
Initializer uniformFor(int64_t inputs, double scale = 1) {
  double bound = scale / std::sqrt(inputs);
  return {.distribution = Distribution::Uniform, .bounds = {-bound, bound}};
}

/// An RMS norm of the gated output over each group's heads, as in mamba_ssm, which trained the
/// published weights. transformers' PyTorch code takes one over all heads. All of it has the
/// groups' shape, so that it is one kernel.
Tensor gatedNorm(ModelBuilder &b, const std::string &name, Tensor x, Tensor gate, int64_t count,
                 double epsilon) {
  if (count == 1)
    return rmsNorm(b, name, x.reshape(gate.shape()) * activate(Activation::Silu, gate), "heads",
                   epsilon);
  const int64_t inner = gate.shape()[2], width = inner / count;
  const Shape shape = {x.shape()[0], x.shape()[1], count, width};
  b.setName(name);
  Tensor groups = x.reshape(shape) * activate(Activation::Silu, gate.reshape(shape));
  Tensor mean = (groups * groups).rowSum() * (1.0 / static_cast<double>(width));
  Tensor normalized = groups * (mean + epsilon).apply<math::RsqrtOp>().alongRows(width);
  Tensor scale = b.weight(name + ".weight", Axis{"heads", inner}, {.mean = 1});
  return (normalized * scale.reshape({count, width}).forEachRow(shape)).reshape(gate.shape());
}

} // namespace

Mamba2Mixer::Mamba2Mixer(const LayerStack &stack, const Mamba2Settings &settings,
                         StringRef headsKey)
    : Block(stack, ".mixer"), settings(settings) {
  stack.config.requireDivisor("n_groups", settings.groups, headsKey, settings.heads);
  if (settings.groups * settings.stateSize > Config::widest)
    throw ConfigError("n_groups x state_size is {0} x {1}, but may be at most {2}", settings.groups,
                      settings.stateSize, Config::widest);
  if (settings.heads * settings.headSize > Config::widest)
    throw ConfigError("{0} x the head size is {1} x {2}, but may be at most {3}", headsKey,
                      settings.heads, settings.headSize, Config::widest);
}

Tensor Mamba2Mixer::forward(const std::string &name, Tensor x, int64_t /*layer*/) {
  const int64_t batch = x.shape()[0], length = x.shape()[1];
  const int64_t inner = settings.heads * settings.headSize,
                shared = settings.groups * settings.stateSize;
  const Axis hidden{"hidden", x.shape()[2]}, heads{"heads", settings.heads};
  const Shape widths = {inner, inner, shared, shared, settings.heads};
  // The gate z, then x, B, C and the time step.
  auto parts = linear(b, name + ".in_proj", x, hidden.name, {heads.name, llvm::sum_of(widths)},
                      {stack.stddev, settings.projectionBias})
                   .split(2, widths);
  Tensor positions = b.separatesSequences() ? b.positions() : Tensor();
  auto convolved =
      convolve(b, name + ".conv1d", ArrayRef(parts).slice(1, 3), heads.name, settings.kernelSize,
               uniformFor(settings.kernelSize), settings.convolutionBias);
  for (Tensor &part : convolved)
    part = activate(settings.activation, part);

  b.setName(name);
  auto forEachToken = [&](Tensor ofHeads) { return ofHeads.forEachRow(parts[4].shape()); };
  Tensor bias = b.weight(name + ".dt_bias", heads,
                         {.distribution = Distribution::Steps,
                          .bounds = llvm::to_vector<3>(settings.initialTimeSteps)});
  Tensor steps = clamped(softplus(parts[4] + forEachToken(bias)), settings.timeStepLimits);
  Tensor rates = b.weight(name + ".A_log", heads, {.distribution = Distribution::LogCounts});
  Tensor logDecay = steps * -forEachToken(rates).apply<math::ExpOp>();
  Tensor skip = forEachToken(b.weight(name + ".D", heads, {.mean = 1}));

  Tensor value = convolved[0].reshape({batch, length, settings.heads, settings.headSize});
  Tensor key = convolved[1].reshape({batch, length, settings.groups, settings.stateSize});
  Tensor query = convolved[2].reshape(key.shape());
  auto scan = ScanOp::create(b, value.getType(), Type(), query, key, value, logDecay,
                             ValueRange{steps, skip}, positions, nullptr, nullptr,
                             std::min(settings.chunk, longestChunk));
  Tensor y = gatedNorm(b, name + ".norm", b(scan.getOutput()), parts[0], settings.groups,
                       stack.norm.epsilon);
  b.setName(name + ".out_proj");
  Tensor weight = b.weight(name + ".out_proj.weight", {hidden, {heads.name, inner}},
                           uniformFor(inner, settings.outputScale));
  Value shift = settings.projectionBias ? b.weight(name + ".out_proj.bias", hidden, {}) : Value();
  return matmul(y, weight, {.transposeRhs = true, .bias = shift});
}

} // namespace lfc::models
