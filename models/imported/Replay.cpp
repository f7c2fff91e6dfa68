#include "models/imported/Replay.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {
namespace {

using Elementwise = Tensor (*)(ArrayRef<Tensor>);

template <typename Op>
Tensor unaryOp(ArrayRef<Tensor> x) {
  return x[0].apply<Op>();
}

template <typename Op>
Tensor binaryOp(ArrayRef<Tensor> x) {
  return x[0].getBuilder()(Op::create(x[0].getBuilder(), x[0], x[1]));
}

/// From 2^23 on, every f32 is whole.
Tensor truncated(ArrayRef<Tensor> operands) {
  Tensor x = operands[0].apply<DetachOp>();
  Tensor isSmall = less(x.apply<math::AbsFOp>(), x.filled(0x1p23));
  return select(isSmall, keepWhere(isSmall, x).to(x.getBuilder().getI32Type()).widened(), x);
}

/// Only what every target has. The front end writes other functions in these.
Elementwise elementwiseOp(StringRef name) {
  static const llvm::StringMap<Elementwise> ops = {
      {"abs", unaryOp<math::AbsFOp>},
      {"add", binaryOp<arith::AddFOp>},
      {"cos", unaryOp<math::CosOp>},
      {"detach", unaryOp<DetachOp>},
      {"div", binaryOp<arith::DivFOp>},
      {"equal", [](ArrayRef<Tensor> x) { return equal(x[0], x[1]); }},
      {"erf", unaryOp<math::ErfOp>},
      {"exp", unaryOp<math::ExpOp>},
      {"less", [](ArrayRef<Tensor> x) { return less(x[0], x[1]); }},
      {"log", unaryOp<math::LogOp>},
      {"max", binaryOp<arith::MaximumFOp>},
      {"min", binaryOp<arith::MinimumFOp>},
      {"mul", binaryOp<arith::MulFOp>},
      {"neg", unaryOp<arith::NegFOp>},
      {"rsqrt", unaryOp<math::RsqrtOp>},
      {"select", [](ArrayRef<Tensor> x) { return select(x[0], x[1], x[2]); }},
      {"sigmoid", unaryOp<LogisticOp>},
      {"sin", unaryOp<math::SinOp>},
      {"sqrt", unaryOp<math::SqrtOp>},
      {"sub", binaryOp<arith::SubFOp>},
      {"tanh", unaryOp<math::TanhOp>},
      {"trunc", truncated},
  };
  return ops.lookup(name);
}

/// Dimension i of `x` becomes `places[i]`, in any order.
Tensor arrange(Tensor x, ArrayRef<int64_t> shape, Shape places) {
  if (!llvm::is_sorted(places)) {
    auto order = llvm::to_vector(llvm::seq(x.rank()));
    llvm::sort(order, [&](int64_t a, int64_t b) { return places[a] < places[b]; });
    x = x.transpose(order);
    llvm::sort(places);
  }
  return x.broadcast(shape, places);
}

} // namespace

int64_t Replay::leadingRank(const nlohmann::json &node) const {
  return node.at("per_token").get<bool>() ? std::ssize(tokens) : 0;
}

Shape Replay::shapeOf(const nlohmann::json &node) const {
  Shape shape(ArrayRef(tokens).take_front(leadingRank(node)));
  llvm::append_range(shape, node.at("shape").get<std::vector<int64_t>>());
  return shape;
}

Tensor Replay::primitive(const nlohmann::json &node, ArrayRef<Tensor> inputs,
                         bool isInputPerToken) {
  const auto op = node.at("op").get<std::string>();
  const Shape shape = shapeOf(node);
  const int64_t leading = leadingRank(node);
  auto dimensionsAfter = [&](Shape first) {
    for (int64_t dimension : node.at("dims"))
      first.push_back(leading + dimension);
    return first;
  };
  if (Elementwise apply = elementwiseOp(op))
    return apply(inputs);
  if (op == "constant")
    return builder.constant(RankedTensorType::get(shape, builder.getF32Type()), node.at("value"));
  if (op == "table")
    return builder.table<float>(shape, node.at("values").get<std::vector<float>>());
  if (op == "iota")
    return builder.iota(shape, 0).widened();
  if (op == "reshape")
    return inputs[0].reshape(shape);
  if (op == "concat")
    return concat(inputs, leading + node.at("dim").get<int64_t>());
  if (op == "reduce")
    return inputs[0].reduce(node.at("kind") == "sum" ? ReduceKind::Sum : ReduceKind::Max,
                            dimensionsAfter({}));
  if (op == "broadcast")
    return arrange(inputs[0], shape,
                   dimensionsAfter(llvm::to_vector(llvm::seq(isInputPerToken ? leading : 0))));
  return other(node, inputs);
}

Tensor Replay::run(const nlohmann::json &nodes) {
  std::vector<SmallVector<Tensor, 3>> results; // of which only a split has several
  for (const nlohmann::json &node : nodes) {
    enter(node);
    const auto places = node.at("inputs").get<std::vector<size_t>>();
    auto inputs = llvm::map_to_vector(places, [&](size_t at) { return results.at(at).front(); });
    if (node.at("op") == "split")
      results.push_back(inputs[0].split(leadingRank(node) + node.at("dim").get<int64_t>(),
                                        node.at("sizes").get<std::vector<int64_t>>()));
    else if (node.at("op") == "part")
      results.push_back({results.at(places[0])[node.at("index").get<size_t>()]});
    else
      results.push_back(
          {primitive(node, inputs, !places.empty() && leadingRank(nodes[places[0]]))});
  }
  return results.back().front();
}

} // namespace lfc::models
