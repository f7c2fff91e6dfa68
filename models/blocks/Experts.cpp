#include "models/blocks/Experts.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {

Experts::Experts(const Mlp &dense, StringRef countKey, int64_t count, StringRef topKKey,
                 int64_t topK)
    : Block(dense.stack, dense.module), dense(dense) {
  router.experts = stack.config.forAllLayers(countKey, count, 1, 4096);
  router.topK = stack.config.forAllLayers(topKKey, topK, 1, 1 << 24);
  if (router.topK > router.experts)
    throw ConfigError("{0} is {1}, but must be from 1 to {2}, which is {3}", topKKey, router.topK,
                      countKey, router.experts);
}

Tensor Experts::forward(const std::string &name, Tensor x, int64_t layer) {
  const int64_t layers = llvm::count_if(
      stack.layers, [](Layer each) { return dynamic_cast<Experts *>(each.feedForward); });
  if (jitter > 0 && b.isStochastic()) {
    b.setName(name);
    Tensor state = b.randomState("hidden_dropout", name + ".jitter");
    x = x * (b.microBatch().random(state, x.shape()) * (2 * jitter) + (1 - jitter));
  }
  Routing routing = route(b, name, x, router, stack.stddev, layers);

  b.setName(name + ".experts");
  auto stacked = [&](const char *part, ArrayRef<Axis> axes, ArrayRef<std::string> kinds) {
    std::vector<std::string> names;
    for (int64_t expert = 0; expert < router.experts; ++expert)
      for (const std::string &kind : kinds)
        names.push_back(llvm::formatv("{0}.experts.{1}.{2}.weight", name, expert, kind));
    return b.weight(name + ".experts." + part, axes, {.stddev = stack.stddev}, names);
  };
  Axis all{"experts", router.experts}, inner{"expert_width", width};
  Axis input{"expert_input", x.shape().back()};
  const bool isGated = dense.settings.form != MlpSettings::Form::Plain;
  auto kinds = ArrayRef(matrices).drop_front(isGated ? 0 : 1);
  Tensor gateUp = stacked("gate_up_proj", {all, {"gate_up", std::ssize(kinds) - 1}, inner, input},
                          kinds.drop_back());
  Tensor down = stacked("down_proj", {all, input, inner}, kinds.take_back());
  IntegerAttr capacity = routing.capacity ? b.getI64IntegerAttr(*routing.capacity) : nullptr;
  Tensor y = b(ExpertsOp::create(b, x.getType(), x, routing.ids, routing.weights, gateUp, down,
                                 ValueRange(), false, nullptr, capacity, dense.activation));
  if (sharedWidth == 0)
    return y;

  Mlp mlp = dense;
  mlp.settings.width = sharedWidth;
  Tensor shared = mlp.forward(name + sharedModule, x, layer);
  if (!gatesShared)
    return y + shared;
  Tensor gate = linear(b, name + sharedModule + "_gate", x, "hidden", {"scalar", 1},
                       {.stddev = stack.stddev, .exact = true});
  return y + shared * gate.reshape(x.shape().drop_back()).apply<LogisticOp>().alongRows(input.size);
}

} // namespace lfc::models
