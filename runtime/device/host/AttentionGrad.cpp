// The backward pass makes each block of scores again. dq sums over keys, and dk and dv over
// queries, so threads can own all their sums in two ways:
//
// - together: an item is a whole kv head. Five matmuls a block.
// - apart: some items make dk and dv for a run of keys, others dq for a block of queries. Seven
//   matmuls a block, but as many items as there are blocks, and little scratch memory.
//
// Both add the same terms in the same order, so the choice never shows in the result.

#include "runtime/device/host/Command.h"

#include "runtime/device/host/AttentionBlocks.h"

#include <array>

namespace lfc::runtime::host {
namespace {

constexpr int64_t mostFloatsTogether = 1 << 20;
constexpr int64_t keysApart = 2 * blockKeys;

class AttentionGrad final : public Command, AttentionBlocks {
public:
  AttentionGrad(const schema::AttentionGrad &gradient, const Context &context)
      : AttentionBlocks(*gradient.forward(), context), dOut(*gradient.d_out(), context.arena),
        dq(*gradient.dq(), context.arena), dk(*gradient.dk(), context.arena),
        dv(*gradient.dv(), context.arena),
        together(5 * roundUp(batch * kvHeads, context.threads) <= 7 * batch * kvHeads &&
                 2 * sequence * paddedSize <= mostFloatsTogether),
        itemKeys(together ? sequence : keysApart) {}

  int64_t scratchFloats() const override {
    return 3 * blockFloats + (5 * blockQueries + 2 * blockKeys + 2 * itemKeys) * paddedSize;
  }

  void run(Workers &workers) const override {
    int64_t runs = divideUp(length(), itemKeys), keyItems = batch * kvHeads * runs;
    workers.forEach(keyItems + (together ? 0 : queryBlocks()), [&](int64_t item, float *scratch) {
      if (item >= keyItems) {
        differentiate(queryBlock(item - keyItems), {0, length()}, {.dq = true}, scratch);
        return;
      }
      int64_t begin = item % runs * itemKeys;
      differentiateKeys(item / runs, {begin, std::min(length(), begin + itemKeys)}, scratch);
    });
  }

private:
  struct Wanted {
    bool dq = false;
    /// Null, or the sums for a range of keys, as [keys, paddedSize].
    float *dk = nullptr, *dv = nullptr;
  };

  /// `group` counts the kv heads of all rows.
  void differentiateKeys(int64_t group, KeyRange keys, float *scratch) const {
    int64_t floats = keys.count() * paddedSize, blocks = heads / kvHeads * blocksPerHead();
    Wanted wanted = {.dq = together, .dk = scratch, .dv = scratch + floats};
    std::fill_n(scratch, 2 * floats, 0.F);
    for (int64_t block = group * blocks; block < (group + 1) * blocks; ++block)
      differentiate(queryBlock(block), keys, wanted, scratch + 2 * floats);
    int64_t row = group / kvHeads, head = group % kvHeads;
    routines.copy(matrixOf(wanted.dk, paddedSize), dk.at(row, head, keys.begin), keys.count(),
                  k.size);
    routines.copy(matrixOf(wanted.dv, paddedSize), dv.at(row, head, keys.begin), keys.count(),
                  v.size);
  }

  /// sums[key, :] += the sum over queries of block[key, query] x rows[query, :]
  void addToKeys(const float *block, KeyRange keys, const float *rows, int64_t size,
                 const QueryBlock &queries, float *sums) const {
    routines.multiply({.m = keys.count(),
                       .n = size,
                       .k = queries.count,
                       .a = block,
                       .aRowStride = blockQueries,
                       .aDepthStride = 1,
                       .b = rows,
                       .bRowStride = paddedSize,
                       .bPanelStride = routines.tileColumns,
                       .c = sums,
                       .cRowStride = paddedSize,
                       .accumulate = true});
  }

  void differentiate(const QueryBlock &queries, KeyRange limits, Wanted wanted,
                     float *scratch) const {
    KeyRange visible = visibleKeys(queries, limits);
    if (visible.count() <= 0) {
      if (wanted.dq) {
        std::fill_n(scratch, queries.count * paddedSize, 0.F);
        routines.copy(matrixOf(scratch, paddedSize),
                      dq.at(queries.row, queries.head, queries.first), queries.count, q.size);
      }
      return;
    }
    ScratchCursor cursor(scratch);
    float *scores = cursor.take(blockFloats), *gradients = cursor.take(blockFloats);
    float *keep = cursor.take(blockFloats);
    float *kScratch = cursor.take(blockKeys * paddedSize);
    float *vScratch = cursor.take(blockKeys * paddedSize);
    int64_t queryFloats = blockQueries * paddedSize;
    float *qColumns = cursor.take(queryFloats), *dOutColumns = cursor.take(queryFloats);
    float *qRows = cursor.take(queryFloats), *dOutRows = cursor.take(queryFloats);
    float *dqColumns = cursor.take(queryFloats);

    gatherColumns(q, queries, qColumns);
    gatherColumns(dOut, queries, dOutColumns);
    if (wanted.dk)
      for (auto [tensor, rows] : {std::pair(&q, qRows), std::pair(&dOut, dOutRows)})
        routines.copy(tensor->at(queries.row, queries.head, queries.first),
                      matrixOf(rows, paddedSize), queries.count, tensor->size);

    std::array<float, blockQueries> queryLse = {}, delta = {};
    std::copy_n(lseOf(queries), queries.count, queryLse.begin());
    float *outColumns = dqColumns; // not yet in use
    gatherColumns(out, queries, outColumns);
    for (int64_t at = 0; at < v.size * blockQueries; at += blockQueries)
      for (int64_t query = 0; query < blockQueries; ++query)
        delta[query] += outColumns[at + query] * dOutColumns[at + query];
    std::fill_n(dqColumns, q.size * blockQueries, 0.F);

    SampleBounds bounds = {};
    forEachBlock(queries, visible, [&](KeyRange keys) {
      Matrix kRows = keyRows(k, queries, keys, kScratch);
      multiplyIntoBlock(kRows, k.size, keys, qColumns, queries, scores);
      multiplyIntoBlock(keyRows(v, queries, keys, vScratch), v.size, keys, dOutColumns, queries,
                        gradients);
      routines.differentiateSoftmax(describeScores(scores, queries, keys, keep, bounds),
                                    queryLse.data(), delta.data(), gradients);
      if (wanted.dq)
        addToColumns(kRows, k.size, keys, gradients, queries, dqColumns);
      if (wanted.dk) {
        int64_t offset = (keys.begin - limits.begin) * paddedSize;
        addToKeys(gradients, keys, qRows, q.size, queries, wanted.dk + offset);
        addToKeys(scores, keys, dOutRows, v.size, queries, wanted.dv + offset);
      }
    });
    if (wanted.dq)
      routines.transpose(matrixOf(dqColumns, blockQueries),
                         dq.at(queries.row, queries.head, queries.first), q.size, queries.count);
  }

  Heads dOut, dq, dk, dv;
  bool together;
  int64_t itemKeys;
};

} // namespace

std::unique_ptr<Command> prepareAttentionGrad(const schema::AttentionGrad &gradient,
                                              const Context &context) {
  return std::make_unique<AttentionGrad>(gradient, context);
}

} // namespace lfc::runtime::host
