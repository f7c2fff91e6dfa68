#include "dialects/graph/StateTree.h"

using namespace mlir;

namespace lfc::graph {

StateTree::StateTree(Tensor maps, int64_t lanes) : lanes(lanes), whole(maps) {
  GraphBuilder &b = maps.getBuilder();
  auto identity = [&](ArrayRef<int64_t> shape) {
    Tensor row = b.iota(shape, 1);
    return onesWhere(equal(row, b.iota(shape, 2)));
  };
  while (whole.shape()[0] > lanes) {
    levels.push_back(unzip(whole, identity));
    whole = batchMatmul(levels.back()[1], levels.back()[0]);
  }
}

StateTree::Pair StateTree::unzip(Tensor steps,
                                 function_ref<Tensor(ArrayRef<int64_t>)> filler) const {
  const int64_t rows = steps.shape()[1], columns = steps.shape()[2];
  if (steps.shape()[0] / lanes % 2 != 0)
    steps = concat({steps, filler({lanes, rows, columns})}, 0);
  const int64_t pairs = steps.shape()[0] / lanes / 2;
  auto parts = steps.reshape({pairs, 2, lanes * rows * columns}).splitEvenly(1, 2);
  auto dense = [&](Tensor x) { return x.apply<CopyOp>().reshape({pairs * lanes, rows, columns}); };
  return {dense(parts[0]), dense(parts[1])};
}

Tensor StateTree::carry(Tensor terms, Direction direction,
                        function_ref<Tensor(Tensor)> start) const {
  GraphBuilder &b = terms.getBuilder();
  const bool isBackward = direction == Direction::Backward;
  const size_t first = isBackward ? 1 : 0, second = 1 - first;
  auto advance = [&](Tensor map, Tensor state, Tensor term) {
    return state ? batchMatmul(map, state, {.transposeLhs = isBackward, .addend = term}) : term;
  };
  auto zeros = [&](ArrayRef<int64_t> shape) { return b.constant(typeOf(terms).clone(shape), 0); };

  SmallVector<Tensor> firstTerms;
  SmallVector<Shape> shapes;
  for (const Pair &maps : levels) {
    shapes.emplace_back(terms.shape());
    Pair pair = unzip(terms, zeros);
    firstTerms.push_back(pair[first]);
    terms = advance(maps[second], pair[first], pair[second]);
  }

  Tensor states = start ? start(terms) : Tensor();
  for (auto [maps, term, shape] : llvm::reverse(llvm::zip_equal(levels, firstTerms, shapes))) {
    const Shape flat = {term.shape()[0] / lanes, 1, lanes * shape[1] * shape[2]};
    Pair pair;
    pair[second] = advance(maps[first], states, term).reshape(flat).apply<CopyOp>();
    pair[first] = (states ? states.reshape(flat) : zeros(flat)).apply<CopyOp>();
    states = withoutPadding(concat(pair, 1).reshape({2 * term.shape()[0], shape[1], shape[2]}), 0,
                            shape[0]);
  }
  return states;
}

} // namespace lfc::graph
