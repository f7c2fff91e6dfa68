// The groups' sizes are data, so each run divides the work anew. A group gets blocks in proportion
// to its rows, and the blocks of all groups make one loop.

#include "runtime/device/host/Command.h"

#include "runtime/device/host/Matmul.h"

#include <algorithm>
#include <vector>

namespace lfc::runtime::host {
namespace {

/// Blocks differ in size, and with this many the threads still end at about the same time.
constexpr int64_t blocksPerThread = 4;

class GroupedGemm final : public Command {
public:
  GroupedGemm(const schema::GroupedGemm &gemm, const Context &context)
      : gemm(gemm), context(context), rows(gemm.a()->shape()->Get(0)),
        groups((gemm.sums_rows() ? gemm.c() : gemm.b())->shape()->Get(0)),
        wantedBlocks(context.threads == 1 ? 1 : context.threads * blocksPerThread) {
    shares.reserve(groups);
  }

  int64_t scratchFloats() const override {
    return Matmul(problemOf(0, {0, rows}), context.routines).mostScratchFloats();
  }

  void run(Workers &workers) const override {
    workers.forEach(divideWork(), [&](int64_t item, float *scratch) {
      const Share &share = std::ranges::upper_bound(shares, item, {}, &Share::firstItem)[-1];
      share.matmul.compute(item - share.firstItem, scratch);
    });
  }

private:
  /// A group that has work, and where its blocks begin in the loop.
  struct Share {
    Matmul matmul;
    int64_t firstItem;
  };

  MatmulProblem problemOf(int64_t group, Span span) const {
    auto rowsOf = [&](const schema::View *view) {
      return from(matrixOf(*view, context.arena), span.begin, 0);
    };
    auto layerOf = [&](const schema::View *view) {
      return from(matrixOf(*view, context.arena, 1), 0, group * view->strides()->Get(0));
    };
    int64_t width = gemm.a()->shape()->Get(1);
    if (gemm.sums_rows())
      return {.m = width,
              .n = gemm.b()->shape()->Get(1),
              .k = span.size,
              .a = {rowsOf(gemm.a()), true},
              .b = {rowsOf(gemm.b()), false},
              .c = layerOf(gemm.c()),
              .accumulate = gemm.accumulate()};
    return {.m = span.size,
            .n = gemm.c()->shape()->Get(1),
            .k = width,
            .a = {rowsOf(gemm.a()), false},
            .b = {layerOf(gemm.b()), gemm.transpose_b()},
            .c = rowsOf(gemm.c()),
            .accumulate = gemm.accumulate()};
  }

  /// Fills `shares`, and returns the count of their blocks. Whatever the offsets are, the groups
  /// stay apart and within the rows.
  int64_t divideWork() const {
    const auto *offsets =
        reinterpret_cast<const int32_t *>(context.arena + gemm.offsets()->offset());
    bool zeroesEmptyGroups = gemm.sums_rows() && !gemm.accumulate();
    shares.clear();
    int64_t items = 0, end = std::clamp<int64_t>(offsets[0], 0, rows);
    int64_t usedRows =
        std::clamp<int64_t>(*std::max_element(offsets, offsets + groups + 1), 1, rows);
    for (int64_t group = 0; group < groups; ++group) {
      int64_t begin = end;
      end = std::clamp<int64_t>(offsets[group + 1], begin, rows);
      if (begin == end && !zeroesEmptyGroups)
        continue;
      Matmul matmul(problemOf(group, {begin, end - begin}), context.routines);
      matmul.divideInto(divideUp(wantedBlocks * (end - begin), usedRows));
      shares.push_back({matmul, items});
      items += matmul.blocks();
    }
    return items;
  }

  const schema::GroupedGemm &gemm;
  Context context;
  int64_t rows, groups, wantedBlocks;
  /// Of the current run. It has room for every group.
  mutable std::vector<Share> shares;
};

} // namespace

std::unique_ptr<Command> prepareGroupedGemm(const schema::GroupedGemm &gemm,
                                            const Context &context) {
  return std::make_unique<GroupedGemm>(gemm, context);
}

} // namespace lfc::runtime::host
