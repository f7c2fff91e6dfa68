// Beside the primitives of Replay.h, a model's trace has these ops:
//   tokens, positions, weight{name}, look_up{padding}(table, ids), boundary(x)
//   linear{input_major, exact}(x, weight, bias?), dropout{share, site}(x)
//   attention{scale, window, softcap, dropout}(q, k, v, sinks?), convolution(x, taps)
//   scan{chunk}(q, k, v, log_decay), delta_rule{chunk}(q, k, v, log_decay, beta)
//   experts{activation, limit, up_offset, is_sigmoid}(x, ids, weights, up, down, logits?, bias?)

#include "models/imported/ImportedModel.h"

#include "models/blocks/Attention.h"
#include "models/blocks/Router.h"
#include "models/imported/Replay.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {
namespace {

template <typename Number>
std::optional<Number> numberIn(const nlohmann::json &object, const char *key) {
  return object.at(key).is_null() ? std::nullopt : std::optional(object.at(key).get<Number>());
}

class ImportedModel : Replay {
public:
  ImportedModel(ModelBuilder &b, const nlohmann::json &description)
      : Replay(b, {b.batch.batchSize, b.batch.length}), b(b), description(description) {
    for (const nlohmann::json &parameter : description.at("parameters"))
      parameters[parameter.at("name").get<std::string>()] = &parameter;
    for (const nlohmann::json &node : description.at("nodes"))
      routers += node.at("op") == "experts";
  }

  ModelOutput build() {
    const nlohmann::json &head = description.at("head");
    ModelOutput model{.hidden = run(description.at("nodes")),
                      .head = {.tied = !head.at("tied_to").is_null(),
                               .stddev = head.at("stddev"),
                               .name = head.at("name"),
                               .bias = head.at("bias"),
                               .scale = head.at("scale"),
                               .softcap = head.at("softcap")}};
    b.layer = layers;
    if (model.head.tied)
      model.embedding = weight(head.at("tied_to"));
    return model;
  }

private:
  /// What lies before the first layer belongs to none, and what follows the last to one more.
  void enter(const nlohmann::json &node) override {
    b.setName(node.at("module").get<std::string>());
    b.layer = numberIn<int64_t>(node, "layer");
    if (b.layer)
      layers = std::max(layers, *b.layer + 1);
    else if (layers > 0)
      b.layer = layers;
  }

  Tensor other(const nlohmann::json &node, ArrayRef<Tensor> x) override {
    const auto op = node.at("op").get<std::string>(), name = node.at("module").get<std::string>();
    auto optional = [&](size_t number) { return number < x.size() ? x[number] : Tensor(); };
    if (op == "tokens")
      return b.tokenInput("tokens").widened();
    if (op == "positions")
      return b.allPositions().widened();
    if (op == "weight")
      return weight(node.at("name"));
    if (op == "look_up")
      return x[0].getDefiningOp<WeightOp>()
                 ? rowsAt(x[0], indices(x[1]), numberIn<int64_t>(node, "padding"))
                 : exactRowsAt(x[0], indices(x[1]));
    if (op == "boundary")
      return boundary(b, x[0]);
    if (op == "linear")
      return matmul(x[0], x[1],
                    {.transposeRhs = !node.at("input_major").get<bool>(),
                     .bias = optional(2),
                     .exact = node.value("exact", false)});
    if (op == "dropout")
      return dropout(b, siteFor(name), x[0], node.at("share"));
    if (op == "attention")
      return attendByHeads(b, siteFor(name), x[0], x[1], x[2],
                           {.scale = node.at("scale"),
                            .window = node.at("window"),
                            .dropout = node.at("dropout"),
                            .softcap = node.at("softcap"),
                            .sinks = optional(3)});
    return op == "experts" ? experts(node, x, optional(5), optional(6)) : recurrence(node, x);
  }

  Tensor recurrence(const nlohmann::json &node, ArrayRef<Tensor> x) {
    Tensor positions = b.separatesSequences() ? b.positions() : Tensor();
    if (node.at("op") == "convolution")
      return b(ConvolutionOp::create(b, x[0].getType(), x[0], x[1], positions));
    const auto chunk = node.at("chunk").get<uint64_t>();
    if (node.at("op") == "scan")
      return b(ScanOp::create(b, x[2].getType(), Type(), x[0], x[1], x[2], x[3],
                              llvm::to_vector_of<Value>(x.drop_front(4)), positions, nullptr,
                              nullptr, chunk)
                   .getOutput());
    return b(DeltaRuleOp::create(b, x[2].getType(), Type(), x[0], x[1], x[2], x[3], x[4], positions,
                                 nullptr, nullptr, chunk)
                 .getOutput());
  }

  Tensor experts(const nlohmann::json &node, ArrayRef<Tensor> x, Tensor logits, Tensor bias) {
    using enum Router::Score;
    const Router router{.experts = x[3].shape()[0],
                        .topK = x[1].shape().back(),
                        .score = node.value("is_sigmoid", false) ? Sigmoid : Softmax,
                        .balanceLoss = description.at("balance_loss")};
    Routing routing = adoptRouting(b, router, {indices(x[1]), x[2]}, logits, bias, routers);
    auto attribute = [&](const char *key) {
      auto number = numberIn<float>(node, key);
      return number ? b.getF32FloatAttr(*number) : nullptr;
    };
    Config settings(node);
    return b(ExpertsOp::create(
        b, x[0].getType(), x[0], routing.ids, routing.weights, x[3], x[4], ValueRange(), false,
        nullptr, routing.capacity ? b.getI64IntegerAttr(*routing.capacity) : nullptr,
        readActivation(settings, "activation", ""), attribute("limit"), attribute("up_offset")));
  }

  Tensor weight(const std::string &name) {
    const nlohmann::json &parameter = *parameters.at(name);
    SmallVector<Axis> axes;
    for (size_t at = 0; at < parameter.at("shape").size(); ++at)
      axes.push_back(
          {parameter.at("axes")[at].get_ref<const std::string &>(), parameter.at("shape")[at]});
    Initializer start{parameter.at("mean"), parameter.at("stddev"),
                      numberIn<int64_t>(parameter, "zero_row")};
    if (const nlohmann::json &bounds = parameter.at("bounds"); !bounds.empty())
      start = {.distribution = Distribution::Uniform, .bounds = {bounds[0], bounds[1]}};
    if (parameter.at("is_trained").get<bool>())
      return b.weight(name, axes, start, parameter.at("matrices").get<std::vector<std::string>>());
    if (axes.size() == 1 && axes[0].name == "scores")
      return b.correctionBias(name, axes[0].size);
    return b.buffer(name, axes, start);
  }

  Tensor indices(Tensor numbers) const {
    auto widening = numbers.getDefiningOp<arith::SIToFPOp>();
    return widening ? b(widening.getIn()) : numbers.to(b.getI32Type());
  }

  /// A module may drop out more than once, and each draw needs numbers of its own.
  std::string siteFor(const std::string &module) {
    int64_t earlier = draws[module]++;
    return earlier == 0 ? module : module + "." + std::to_string(earlier);
  }

  ModelBuilder &b;
  const nlohmann::json &description;
  llvm::StringMap<const nlohmann::json *> parameters;
  llvm::StringMap<int64_t> draws;
  int64_t layers = 0, routers = 0;
};

} // namespace

ModelOutput buildImported(ModelBuilder &b, Config &config, const nlohmann::json &description) {
  if (auto longest = numberIn<int64_t>(description, "longest"))
    requirePositions(b, *longest);
  for (const std::string &key : description.at("settings").get<std::vector<std::string>>())
    config.has(key); // which counts as reading it
  ModelFacts &facts = b.facts;
  description.at("head").at("vocabulary").get_to(facts.vocabulary);
  description.at("base_prefix").get_to(facts.basePrefix);
  description.at("ignored_suffixes").get_to(facts.ignoredSuffixes);
  description.at("spare_prefixes").get_to(facts.sparePrefixes);
  description.at("renamed").get_to(facts.renamed);
  description.at("stacking").get_to(facts.stacking);
  if (!facts.stacking.empty())
    facts.beyondPeft.emplace_back(".experts.");
  return ImportedModel(b, description).build();
}

} // namespace lfc::models
