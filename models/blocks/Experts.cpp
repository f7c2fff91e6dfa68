#include "models/blocks/Experts.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {

Experts::Experts(Config &config, StringRef countKey, int64_t count, StringRef chosenKey,
                 int64_t chosen) {
  router.experts = config.forAllLayers(countKey, count, 1, 4096);
  router.chosen = config.forAllLayers(chosenKey, chosen, 1, 1 << 24);
  if (router.chosen < 1 || router.chosen > router.experts)
    throw ConfigError("{0} is {1}, but must be from 1 to {2}, which is {3}", chosenKey,
                      router.chosen, countKey, router.experts);
}

Tensor mixtureOfExperts(ModelBuilder &b, const std::string &layerName, Tensor x,
                        const Experts &experts, Mlp dense, int64_t layers) {
  const std::string name = layerName + experts.module;
  const double deviation = dense.settings.deviation;
  if (experts.jitter > 0 && b.isTraining()) {
    b.setName(name);
    Tensor state = b.randomState("hidden_dropout", name + ".jitter");
    x = x * (b.microBatch().random(state, x.shape()) * (2 * experts.jitter) + (1 - experts.jitter));
  }
  Routing routing = route(b, name, x, experts.router, deviation, layers);

  b.setName(name + ".experts");
  auto stack = [&](const char *part, ArrayRef<Axis> axes, ArrayRef<std::string> kinds) {
    std::vector<std::string> names;
    for (int64_t expert = 0; expert < experts.router.experts; ++expert)
      for (const std::string &kind : kinds)
        names.push_back(llvm::formatv("{0}.experts.{1}.{2}.weight", name, expert, kind));
    return b.stackedWeight(name + ".experts." + part, axes, {.deviation = deviation}, names);
  };
  Axis all{"experts", experts.router.experts}, width{"expert_width", experts.width};
  Axis input{"expert_input", x.shape().back()};
  auto kinds = ArrayRef(experts.matrices).drop_front(dense.form == Mlp::Form::Plain ? 1 : 0);
  Tensor gateUp = stack("gate_up_proj", {all, {"gate_up", std::ssize(kinds) - 1}, width, input},
                        kinds.drop_back());
  Tensor down = stack("down_proj", {all, input, width}, kinds.take_back());
  IntegerAttr capacity = routing.capacity ? b.getI64IntegerAttr(*routing.capacity) : nullptr;
  Tensor y = b(ExpertsOp::create(b, x.getType(), x, routing.ids, routing.weights, gateUp, down,
                                 ValueRange(), false, nullptr, capacity, dense.activation));
  if (experts.sharedWidth == 0)
    return y;

  dense.width = experts.sharedWidth;
  Tensor shared = dense(b, name + experts.sharedModule, x);
  if (!experts.gatesShared)
    return y + shared;
  Tensor gate = linear(b, name + experts.sharedModule + "_gate", x, "hidden", {"scalar", 1},
                       {.deviation = deviation, .exact = true});
  return y + shared * gate.reshape(x.shape().drop_back()).apply<LogisticOp>().alongRows(input.size);
}

} // namespace lfc::models
