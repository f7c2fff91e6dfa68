#include "dialects/graph/Slicing.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"
#include "passes/optimizer/Owners.h"
#include "passes/optimizer/ShardUpdate.h"

#include <numeric>

using namespace mlir;
using namespace lfc::dist;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_ADDMUON
#include "passes/Passes.h.inc"

namespace {

/// PyTorch's name for it.
constexpr StringLiteral momentumName = "momentum_buffer";

/// Between a stack's slots and its whole matrices, [count, rows, columns].
class Assembly {
public:
  Assembly(const Stack &stack, const Team &team, const Mesh &mesh) : count(stack.count) {
    for (auto [side, size] : llvm::zip_equal(sides, stack.like.getShape().asArrayRef()))
      side = {{}, {size}, {size}};
    for (CutAttr cut : stack.like.getCutList())
      sides[cut.getDimension()] = {Axes(cut.getAxes().asArrayRef()),
                                   Shape(cut.getRuns().asArrayRef()),
                                   Shape(cut.getBlocks().asArrayRef())};
    // A slot's dimensions, in the order that a whole matrix has them.
    int64_t first = std::ssize(team.partAxes);
    order = {first};
    for (auto [number, side] : llvm::enumerate(sides)) {
      for (int64_t axis : side.axes)
        order.push_back(llvm::find(team.partAxes, axis) - team.partAxes.begin());
      order.push_back(first + 1 + number);
      side.ranks = mesh.sizeOf(side.axes);
    }
    for (int64_t axis : team.partAxes)
      parts.push_back(mesh.sizeOf(axis));
  }

  Tensor joined(Tensor slots) const {
    Tensor all =
        slots.reshape(slotShape(llvm::sum_of(sides[0].blocks), llvm::sum_of(sides[1].blocks)));
    return forEachBlock(
        all, all.rank() - 2, &Side::blocks, 1, [&](Tensor block, size_t i, size_t j) {
          Shape places(order.size());
          for (auto [place, dimension] : llvm::enumerate(order))
            places[dimension] = place;
          Tensor padded =
              block.broadcast(reordered(block.shape()), places).reshape(paddedShape(i, j));
          return withoutPadding(withoutPadding(padded, 1, sides[0].runs[i]), 2, sides[1].runs[j]);
        });
  }

  Tensor parted(Tensor matrices) const {
    auto part = [&](Tensor run, size_t i, size_t j) {
      Shape padded = paddedShape(i, j), shape = slotShape(sides[0].blocks[i], sides[1].blocks[j]);
      Tensor whole = zeroPadded(zeroPadded(run, 1, padded[1]), 2, padded[2]);
      return whole.reshape(reordered(shape)).broadcast(shape, order);
    };
    return forEachBlock(matrices, 1, &Side::runs, std::ssize(parts) + 1, part).flattened();
  }

private:
  /// The rows or the columns, as a `CutAttr` has them.
  struct Side {
    Axes axes;
    Shape runs, blocks;
    int64_t ranks = 1;
  };

  /// Cuts two dimensions from `from` on, and joins what `change` makes of each block from `to` on.
  Tensor forEachBlock(Tensor x, int64_t from, Shape Side::*sizes, int64_t to,
                      function_ref<Tensor(Tensor, size_t, size_t)> change) const {
    auto bands = x.split(from, sides[0].*sizes);
    for (auto [i, band] : llvm::enumerate(bands)) {
      auto blocks = band.split(from + 1, sides[1].*sizes);
      for (auto [j, block] : llvm::enumerate(blocks))
        block = change(block, i, j);
      band = concat(blocks, to + 1);
    }
    return concat(bands, to);
  }

  Shape slotShape(int64_t rows, int64_t columns) const {
    Shape shape = parts;
    shape.append({count, rows, columns});
    return shape;
  }
  Shape paddedShape(size_t i, size_t j) const {
    return {count, sides[0].ranks * sides[0].blocks[i], sides[1].ranks * sides[1].blocks[j]};
  }
  Shape reordered(ArrayRef<int64_t> shape) const {
    return llvm::map_to_vector<4>(order, [&](int64_t dimension) { return shape[dimension]; });
  }

  int64_t count;
  std::array<Side, 2> sides;
  Shape parts, order;
};

/// A handover in a team of one: a single look-up of pieces, unless they would be too short.
Tensor handOverAlone(CollectiveKind kind, Tensor source, int64_t length, ArrayRef<RunAttr> runs) {
  constexpr int64_t shortestPiece = 1024;
  struct Move {
    int64_t from, to, count;
  };
  SmallVector<Move> moves;
  int64_t available = source.shape()[0], piece = std::gcd(available, length);
  for (RunAttr run : runs) {
    Move move{run.getShardOffset() + run.getStart(), run.getPlace(), run.getCount()};
    if (kind == CollectiveKind::FromOwners)
      std::swap(move.from, move.to);
    piece = std::gcd(std::gcd(piece, move.count), std::gcd(move.from, move.to));
    moves.push_back(move);
  }

  GraphBuilder &b = source.getBuilder();
  if (piece < shortestPiece) {
    llvm::sort(moves, [](Move a, Move c) { return a.to < c.to; });
    return layFlat(b, length, llvm::map_to_vector(moves, [&](Move move) {
                     Shape sizes = {move.from, move.count, available - move.from - move.count};
                     llvm::erase(sizes, 0);
                     return std::pair(move.to, source.split(0, sizes)[move.from > 0 ? 1 : 0]);
                   }));
  }
  SmallVector<int32_t> sources(length / piece, -1);
  for (Move move : moves)
    for (int64_t done = 0; done < move.count; done += piece)
      sources[(move.to + done) / piece] = (move.from + done) / piece;
  Tensor ids = b.table<int32_t>(length / piece, sources),
         pieces = source.reshape({available / piece, piece});
  if (!llvm::is_contained(sources, -1))
    return rowsAt(pieces, ids).flattened();
  Tensor isPadding = less(ids, ids.filled(0));
  Tensor rows = rowsAt(pieces, select(isPadding, ids.filled(0), ids));
  return select(isPadding.alongRows(piece), rows.filled(0), rows).flattened();
}

/// Writes one pipeline rank's task.
class Updater {
public:
  Updater(GraphBuilder &b, Storage &storage, const AddMuonOptions &options)
      : b(b), storage(storage), mesh(storage.mesh), options(options),
        element(options.bf16 ? Type(b.getBF16Type()) : b.getF32Type()),
        step(b.read(storage.output(b, "grad_norm"), 0, {}),
             b.read(storage.output(b, "loss"), 0, {})) {}

  /// Among ranks, a wave travels while its neighbours are orthogonalised.
  void update(ArrayRef<const Wave *> waves) {
    int64_t count = std::ssize(waves), lag = mesh.everyone().getMembers() > 1 ? 1 : 0;
    SmallVector<Tensor> values(count);
    for (int64_t next = 0; next < count + 2 * lag; ++next) {
      if (next < count)
        values[next] = send(*waves[next]);
      if (int64_t wave = next - lag; wave >= 0 && wave < count)
        values[wave] = orthogonalize(*waves[wave], values[wave]);
      if (int64_t wave = next - 2 * lag; wave >= 0)
        apply(*waves[wave], values[wave]);
    }
  }

private:
  static Shape shardLengths(const Wave &wave) {
    return llvm::map_to_vector<4>(wave.groups,
                                  [](GroupOp group) { return group.getShardLength(); });
  }
  static Shape stackLengths(const Wave &wave) {
    return llvm::map_to_vector<4>(wave.stacks, [](const Stack &stack) { return stack.length; });
  }

  Tensor handOver(CollectiveKind kind, const Wave &wave, Tensor source, int64_t length) {
    b.setName("optimizer.muon.handover");
    ChannelAttr channel = wave.team.channel(mesh);
    if (channel.getMembers() == 1)
      return handOverAlone(kind, source, length, wave.runs);
    Tensor zeros = b.constant(RankedTensorType::get(length, element), 0);
    return b(HandoverOp::create(b, zeros.getType(), kind, source, zeros, channel,
                                OwnershipAttr::get(b.getContext(), mesh.sizeOf(wave.team.partAxes),
                                                   mesh.sizeOf(wave.team.shardAxes), wave.runs)));
  }

  Tensor nextMomentum(ShardUpdate &shard, Tensor gradients) const {
    Tensor old = shard.state(momentumName);
    return old + (gradients - old) * (1 - options.momentum);
  }

  /// Moves the momentum, and gives the slots. Packed momentum shares its word with the master's
  /// correction, so `apply` computes it again and writes both.
  Tensor send(const Wave &wave) {
    SmallVector<Tensor> updates;
    for (GroupOp group : wave.groups) {
      b.setName("optimizer." + group.getSymName() + ".momentum");
      ShardUpdate shard(storage, group, step);
      Tensor g = shard.clippedGradients(), momentum = nextMomentum(shard, g);
      if (!group.getPacked())
        shard.setState(momentumName, momentum);
      updates.push_back(
          (options.nesterov ? g + (momentum - g) * options.momentum : momentum).to(element));
    }
    return handOver(CollectiveKind::ToOwners, wave, concat(updates, 0),
                    llvm::sum_of(stackLengths(wave)));
  }

  /// Gives the direction for each element of the rank's shards.
  Tensor orthogonalize(const Wave &wave, Tensor slots) {
    auto stacks = slots.split(0, stackLengths(wave));
    for (auto [value, stack] : llvm::zip_equal(stacks, wave.stacks)) {
      b.setName("optimizer.muon.slices");
      Assembly assembly(stack, wave.team, mesh);
      value = assembly.parted(
          applyToEach(stack.function, assembly.joined(value).widened()).to(element));
    }
    Tensor own = handOver(CollectiveKind::FromOwners, wave, concat(stacks, 0),
                          llvm::sum_of(shardLengths(wave)));
    // All replicas but the owner's have zeros, so this sum is exact.
    return collective(CollectiveKind::AllReduce, own, wave.team.replicas(mesh));
  }

  void apply(const Wave &wave, Tensor directions) {
    for (auto [each, direction] :
         llvm::zip_equal(wave.groups, directions.split(0, shardLengths(wave)))) {
      GroupOp group = each;
      b.setName("optimizer." + group.getSymName());
      ShardUpdate shard(storage, group, step);
      if (group.getPacked())
        shard.setState(momentumName, nextMomentum(shard, shard.clippedGradients()));
      shard.descend(direction.widened() * step.learningRate);
    }
  }

  GraphBuilder &b;
  const Storage &storage;
  const Mesh &mesh;
  const AddMuonOptions &options;
  Type element;
  Step step;
};

struct AddMuon : impl::AddMuonBase<AddMuon> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    GraphBuilder b(&getContext());
    for (auto group : module.getOps<GroupOp>())
      if (optimizerOf(group) == Optimizer::Muon)
        declareOptimizerState(b, group, {momentumName});
    Storage storage(module);
    if (failed(storage.checkGrouped()))
      return signalPassFailure();
    FailureOr<std::vector<Wave>> waves = planWaves(module, storage, waveElements);
    if (failed(waves))
      return signalPassFailure();

    AddMuonOptions options{momentum, nesterov, bf16};
    for (int64_t rank = 0; rank < storage.mesh.pipelineRanks(); ++rank) {
      auto own = llvm::filter_to_vector(llvm::make_pointer_range(*waves), [&](const Wave *wave) {
        return llvm::is_contained(wave->team.pipelineRanks, rank);
      });
      if (own.empty())
        continue;
      b.setName("optimizer.muon");
      func::FuncOp task = beginTaskIn(b, module, "train", rank, "update_muon");
      Updater(b, storage, options).update(SmallVector<const Wave *>(own.begin(), own.end()));
      eraseUnused(task.front());
    }
  }
};

} // namespace
} // namespace lfc::passes
