// Of the sequence's 2c pieces, rank r has the *early* piece r and the *late* piece 2c - 1 - r.
// Queries stay, and each rank's keys and values visit all others. With those of rank j, rank r has
// these blocks to compute, each of one piece against one piece:
//
//     any j    late queries, early keys
//     j = r    early queries, early keys; late queries, late keys: both causal
//     j < r    early queries, early keys
//     j > r    late queries, late keys
//
// The last two lines are one block, whose operands each rank selects. So all ranks run the same
// commands and do the same work, and a library can take every block.
//
// In a double ring, keys go round a window of neighbours, while the set that they began the round
// with is on its way to the next window. Their gradients follow them, and go home at the end.

#include "passes/expand/AttentionBlocks.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {
namespace {

using Tensors = SmallVector<Tensor>;
/// For the early piece and the late one.
using Halves = std::array<Tensors, 2>;

/// Keys and values, or their gradients, as one message.
Tensor pack(const Halves &halves) {
  return concat({concat(halves[0], 3), concat(halves[1], 3)}, 0);
}

class Ring {
public:
  Ring(AttentionBlocks &blocks, const dist::Mesh &mesh, ArrayRef<Tensor> operands)
      : blocks(blocks), mesh(mesh), size(mesh.sizeOf(mesh.ring())), window(mesh.ringWindow()),
        piece(operands[0].shape()[1] / 2), element(operands[0].element()) {
    for (auto [number, operand] : llvm::enumerate(operands)) {
      bool isLse = operand.rank() == 3, travels = number == 1 || number == 2;
      for (auto [half, part] : llvm::enumerate(operand.splitEvenly(isLse ? 2 : 1, 2)))
        (travels ? keys : queries)[half].push_back(isLse ? part.apply<CopyOp>() : part);
    }
  }

  Tensors forward() {
    Halves sums;
    for (int64_t step = 0; step < size; ++step) {
      Visit visit = computeStep(step);
      for (int half : {0, 1}) {
        SmallVector<Tensors> terms;
        if (step > 0)
          terms.push_back(sums[half]);
        const Tensors &own = visit.alike[half];
        terms.push_back({own[0], visit.ifItCounts(half, own[1], -INFINITY)});
        if (half == 1)
          terms.push_back(visit.across);
        sums[half] = mergeBlocks(terms);
      }
    }
    return {concat({sums[0][0].to(element), sums[1][0].to(element)}, 1),
            concat({sums[0][1], sums[1][1]}, 2)};
  }

  Tensors backward() {
    auto add = [](Tensor &sum, Tensor term) { sum = sum ? sum + term : term; };
    std::array<Tensor, 2> dQuery;
    Halves home;
    Tensor travelling;
    for (int64_t step = 0; step < size; ++step) {
      Visit visit = computeStep(step);
      Halves dKeys = travelling ? unpack(travelling) : Halves{Tensors(2), Tensors(2)};
      for (int half : {0, 1})
        for (auto [number, gradient] : llvm::enumerate(visit.alike[half]))
          add(number == 0 ? dQuery[half] : dKeys[half][number - 1],
              visit.ifItCounts(half, gradient.widened(), 0));
      for (auto [number, gradient] : llvm::enumerate(visit.across))
        add(number == 0 ? dQuery[1] : dKeys[0][number - 1], gradient.widened());
      if (step == 0)
        home = dKeys;
      else
        travelling = move(pack(dKeys), step, (step + 1) % size, "gradients of keys");
    }
    Halves returned = unpack(travelling);
    Tensors results = {concat({dQuery[0].to(element), dQuery[1].to(element)}, 1)};
    for (int which : {0, 1})
      results.push_back(concat({(home[0][which] + returned[0][which]).to(element),
                                (home[1][which] + returned[1][which]).to(element)},
                               1));
    return results;
  }

private:
  /// The results of one step's blocks.
  struct Visit {
    Tensors across;   ///< late queries, early keys
    Halves alike;     ///< early with early, and late with late
    Tensor isEarlier; ///< whether the keys are an earlier rank's; null for the rank's own

    Tensor ifItCounts(int half, Tensor x, double otherwise) const {
      if (!isEarlier)
        return x;
      Tensor filler = x.filled(otherwise);
      return half == 0 ? select(isEarlier, x, filler) : select(isEarlier, filler, x);
    }
  };

  Halves unpack(Tensor packed) const {
    Tensors halves = packed.splitEvenly(0, 2);
    Shape sizes = {keys[0][0].shape()[3], keys[0][1].shape()[3]};
    return {halves[0].split(3, sizes), halves[1].split(3, sizes)};
  }

  /// Whose keys `rank` has in a step.
  int64_t ownerAt(int64_t step, int64_t rank) const {
    return (rank / window * window + size - step / window * window) % size +
           (rank + window - step % window) % window;
  }

  /// Sends what goes with each owner's keys from where they are in one step to where in another.
  Tensor move(Tensor x, int64_t from, int64_t to, StringRef carries) const {
    Shape holders(size), sources(size);
    for (int64_t rank = 0; rank < size; ++rank)
      holders[ownerAt(from, rank)] = rank;
    for (int64_t rank = 0; rank < size; ++rank)
      sources[rank] = holders[ownerAt(to, rank)];
    return dist::permute(x, mesh.channel(carries, mesh.ring()), sources);
  }

  /// Takes up this step's keys, and first sends them on, so that the blocks hide the transfer.
  void passKeys(int64_t step) {
    Tensor packed = step == 0 ? pack(keys) : step % window == 0 ? nextWindow : nextNeighbour;
    keys = unpack(packed);
    if ((step + 1) % window != 0)
      nextNeighbour = move(packed, step, step + 1, "keys");
    if (step % window == 0 && step + window < size)
      nextWindow = move(packed, step, step + window, "keys between windows");
  }

  /// `halves` gives the halves of queries and of keys for a rank and the keys' owner.
  Tensors block(int64_t step, ArrayRef<Tensor> ofQueries, ArrayRef<Tensor> ofKeys,
                function_ref<std::pair<int, int>(int64_t, int64_t)> halves) {
    auto start = [&](int64_t rank, int half) {
      return (half ? 2 * size - 1 - rank : rank) * piece;
    };
    AttentionBlocks::Starts starts;
    for (int64_t rank = 0; rank < size; ++rank) {
      auto [query, key] = halves(rank, ownerAt(step, rank));
      starts.emplace_back(start(rank, query), start(ownerAt(step, rank), key));
    }
    Tensors operands = {ofQueries[0], ofKeys[0], ofKeys[1]};
    llvm::append_range(operands, ofQueries.drop_front());
    return blocks.compute(operands, starts);
  }

  Visit computeStep(int64_t step) {
    passKeys(step);
    Visit visit{block(step, queries[1], keys[0], [](auto...) { return std::pair(1, 0); })};
    if (step == 0) {
      for (int half : {0, 1})
        visit.alike[half] =
            block(step, queries[half], keys[half], [&](auto...) { return std::pair(half, half); });
      return visit;
    }
    Tensor flag = blocks
                      .ownRow(llvm::map_to_vector(
                          llvm::seq(size),
                          [&](int64_t rank) -> int32_t { return ownerAt(step, rank) < rank; }))
                      .reshape({});
    visit.isEarlier = less(flag.filled(0), flag);
    auto chosen = [&](const Halves &halves) {
      Tensors tensors;
      for (auto [early, late] : llvm::zip_equal(halves[0], halves[1]))
        tensors.push_back(
            select(visit.isEarlier, early.widened(), late.widened()).to(early.element()));
      return tensors;
    };
    Tensors ofQueries = chosen(queries), ofKeys = chosen(keys);
    visit.alike[0] = visit.alike[1] =
        block(step, ofQueries, ofKeys, [](int64_t rank, int64_t owner) {
          return owner < rank ? std::pair(0, 0) : std::pair(1, 1);
        });
    return visit;
  }

  AttentionBlocks &blocks;
  const dist::Mesh &mesh;
  const int64_t size, window, piece;
  const Type element;
  Halves queries; ///< and, for a gradient, the output, its lse and its gradient
  Halves keys;    ///< and values: those of the current step
  Tensor nextNeighbour, nextWindow;
};

} // namespace

Tensors ringAttention(AttentionBlocks &blocks, const dist::Mesh &mesh, ArrayRef<Tensor> operands) {
  Ring ring(blocks, mesh, operands);
  return operands.size() == 3 ? ring.forward() : ring.backward();
}

} // namespace lfc::passes
