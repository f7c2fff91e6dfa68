#include "models/blocks/Experts.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {
namespace {

/// [batch, sequence, experts], with 0 for those that a token does not take.
Tensor weightsByExpert(const Routing &routing, int64_t experts) {
  Tensor ids = routing.ids.alongRows(experts);
  Tensor isTaken = equal(ids, ids.getBuilder().iota(ids.shape(), 3));
  return keepWhere(isTaken, routing.weights.alongRows(experts)).reduce(ReduceKind::Sum, 2);
}

} // namespace

Experts::Experts(const Mlp &dense, StringRef countKey, int64_t count, StringRef topKKey,
                 int64_t topK)
    : Block(dense.stack, dense.module), dense(dense) {
  router.experts = stack.config.forAllLayers(countKey, count, 1, 4096);
  router.topK = stack.config.forAllLayers(topKKey, topK, 1, 1 << 24);
  if (router.topK > router.experts)
    throw ConfigError("{0} is {1}, but must be from 1 to {2}, which is {3}", topKKey, router.topK,
                      countKey, router.experts);
}

void Experts::stackInCheckpoints(StringRef stacking) {
  b.facts.stacking = stacking;
  // No file has these names. They differ from an MLP's, so that `lora.targets` means what it does
  // in PEFT, which has no adapters under them.
  matrices = {"expert_gate", "expert_up", "expert_down"};
  b.facts.beyondPeft.emplace_back(".experts.");
}

Tensor Experts::mix(const std::string &name, Tensor x, Tensor forRouter) {
  const int64_t layers = llvm::count_if(
      stack.layers, [](Layer each) { return dynamic_cast<Experts *>(each.feedForward); });
  Routing routing = route(b, name, forRouter, router, stack.stddev, layers);
  const LinearSettings projection{stack.stddev, dense.settings.bias};
  Tensor routed = latentWidth == 0 ? x
                                   : linear(b, name + ".fc1_latent_proj", x, "hidden",
                                            {"latent", latentWidth}, projection);

  b.setName(name + ".experts");
  auto stacked = [&](const std::string &part, ArrayRef<Axis> axes, ArrayRef<std::string> kinds) {
    std::vector<std::string> names;
    for (int64_t expert = 0; expert < router.experts; ++expert)
      for (const std::string &kind : kinds)
        names.push_back(llvm::formatv("{0}.experts.{1}.{2}.weight", name, expert, kind));
    return b.weight(name + part, axes, {.stddev = stack.stddev}, names);
  };
  Axis all{"experts", router.experts}, inner{"expert_width", width};
  Axis input{"expert_input", routed.shape().back()};
  const bool isGated = dense.settings.form != MlpSettings::Form::Plain;
  auto kinds = ArrayRef(matrices).drop_front(isGated ? 0 : 1);
  Tensor gateUp = stacked(stacks[0], {all, {"gate_up", std::ssize(kinds) - 1}, inner, input},
                          kinds.drop_back());
  Tensor down = stacked(stacks[1], {all, input, inner}, kinds.take_back());
  IntegerAttr capacity = routing.capacity ? b.getI64IntegerAttr(*routing.capacity) : nullptr;
  SmallVector<Value, 1> extras;
  if (hasBiases)
    extras.push_back(
        b.weight(name + stacks[0] + "_bias", {all, {inner.name, width * gateUp.shape()[1]}}, {}));
  if (weighsInput) {
    routed = routed * routing.weights.rowSum().alongRows(input.size);
    routing.weights = routing.weights.filled(1);
  }
  auto optional = [&](std::optional<double> x) { return x ? b.getF32FloatAttr(*x) : nullptr; };
  Tensor y = b(ExpertsOp::create(b, routed.getType(), routed, routing.ids, routing.weights, gateUp,
                                 down, extras, false, nullptr, capacity, dense.activation,
                                 optional(dense.settings.limit), optional(upOffset)));
  if (hasBiases) // which no expert need see, so every rank has them all
    y = y + matmul(weightsByExpert(routing, all.size),
                   b.weight(name + stacks[1] + "_bias",
                            {{"scores", all.size}, {"hidden", input.size}}, {}),
                   {.exact = true});
  if (latentWidth > 0)
    y = linear(b, name + ".fc2_latent_proj", y, "latent", {"hidden", stack.hidden}, projection);
  return y;
}

Tensor Experts::forward(const std::string &name, Tensor x, int64_t layer) {
  if (jitter > 0 && b.isStochastic()) {
    b.setName(name);
    Tensor state = b.randomState("hidden_dropout", name + ".jitter");
    x = x * (b.microBatch().random(state, x.shape()) * (2 * jitter) + (1 - jitter));
  }
  Tensor y = mix(name, x, x);
  if (sharedWidth == 0)
    return y;

  Mlp mlp = dense;
  mlp.settings.width = sharedWidth;
  Tensor shared = mlp.forward(name + sharedModule, x, layer);
  if (!gatesShared)
    return y + shared;
  Tensor gate = linear(b, name + sharedModule + "_gate", x, "hidden", {"scalar", 1},
                       {.stddev = stack.stddev, .exact = true});
  return y +
         shared * gate.reshape(x.shape().drop_back()).apply<LogisticOp>().alongRows(stack.hidden);
}

Experts mixtralExperts(const LayerStack &stack, int64_t width, int64_t count, int64_t topK) {
  Config &config = stack.config;
  Experts experts(Mlp(stack, {.width = width, .module = ".block_sparse_moe"}),
                  config.either("num_experts", "num_local_experts"), count, "num_experts_per_tok",
                  topK);
  experts.router.renormalizes = true;
  experts.router.balanceLoss = config.fraction("router_aux_loss_coef", 0.001);
  experts.jitter = config.fraction("router_jitter_noise", 0);
  experts.matrices = {"w1", "w3", "w2"};
  stack.b.facts.renamed = {".block_sparse_moe.=.mlp."};
  return experts;
}

} // namespace lfc::models
