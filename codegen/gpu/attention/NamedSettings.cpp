#include "codegen/gpu/attention/NamedSettings.h"

#include "dialects/graph/GraphBuilder.h"

#include <bit>
#include <numbers>

using namespace mlir;
using lfc::graph::Tensor;

namespace lfc::codegen {
namespace {

ScalarFunction buildFunction(ArrayRef<Type> elements,
                             function_ref<SmallVector<Value>(ArrayRef<Tensor>)> body) {
  graph::GraphBuilder b(elements.front().getContext());
  OwningOpRef<func::FuncOp> function = func::FuncOp::create(b, "scalar", b.getFunctionType({}, {}));
  Block *block = b.createBlock(&function->getBody());
  SmallVector<Tensor> arguments;
  for (Type element : elements)
    arguments.push_back(b(block->addArgument(RankedTensorType::get({}, element), b.getLoc())));
  auto exit = func::ReturnOp::create(b, body(arguments));
  function->setType(b.getFunctionType(block->getArgumentTypes(), exit.getOperandTypes()));
  return ScalarFunction(std::move(function));
}

/// Artifact.fbs defines it.
Tensor alibiSlope(Tensor head, int64_t heads) {
  auto power = static_cast<double>(std::bit_floor<uint64_t>(heads));
  Tensor halfSteps =
      select(less(head, head.filled(power)), head * 2 + 2, head * 2 + (1 - 2 * power));
  return (halfSteps.to(head.getBuilder().getF32Type()) * (-4 * std::numbers::ln2 / power))
      .apply<math::ExpOp>();
}

} // namespace

ScalarFunction maskFunctionOf(graph::AttentionAttr settings) {
  Type word = IntegerType::get(settings.getContext(), 32);
  return buildFunction({word, word}, [&](ArrayRef<Tensor> arguments) -> SmallVector<Value> {
    Tensor query = arguments[0], length = arguments[1];
    graph::GraphBuilder &b = query.getBuilder();
    auto tokens = [&](int64_t count) { return query.filled(std::min<int64_t>(count, INT32_MAX)); };
    Tensor end = settings.getCausal() ? query + 1 : length;
    Tensor begin = settings.getWindow() > 0 ? end - tokens(settings.getWindow()) : query.filled(0);
    if (settings.getChunk() > 0) {
      Tensor inChunk = b(arith::RemUIOp::create(b, query, tokens(settings.getChunk())));
      begin = b(arith::MaxSIOp::create(b, begin, query - inChunk));
    }
    return {begin, end};
  });
}

ScoreFunction scoreFunctionOf(graph::AttentionAttr settings, int64_t heads) {
  if (!settings.getSoftcap() && !settings.getAlibi())
    return {};
  Builder types(settings.getContext());
  Type real = types.getF32Type(), word = types.getI32Type();
  return *ScoreFunction::of(
      buildFunction({real, word, word, word}, [&](ArrayRef<Tensor> arguments) {
        using enum ScoreFunction::Argument;
        Tensor score = arguments[Score];
        if (settings.getSoftcap()) {
          double cap = settings.getSoftcap().getValueAsDouble();
          score = (score * (1 / cap)).apply<math::TanhOp>() * cap;
        }
        if (settings.getAlibi()) {
          Tensor slope = alibiSlope(arguments[Head], std::max(heads, settings.getWholeHeads()));
          // Converting each position, and not their difference, is work for a row or a column.
          Tensor key = arguments[Key].to(real);
          score = score + slope * (key - arguments[Query].to(real));
        }
        return SmallVector<Value>{score};
      }));
}

} // namespace lfc::codegen
