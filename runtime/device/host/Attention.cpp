// The forward pass: a work item is a block of queries, and runs an online softmax over its keys.

#include "runtime/device/host/Command.h"

#include "runtime/device/host/AttentionBlocks.h"

#include <array>
#include <cmath>
#include <limits>

namespace lfc::runtime::host {
namespace {

class Attention final : public Command, AttentionBlocks {
public:
  using AttentionBlocks::AttentionBlocks;

  int64_t scratchFloats() const override {
    return 2 * blockFloats + (2 * blockQueries + blockKeys) * paddedSize;
  }

  void run(Workers &workers) const override {
    workers.forEach(queryBlocks(),
                    [&](int64_t item, float *scratch) { attend(queryBlock(item), scratch); });
  }

private:
  void attend(const QueryBlock &queries, float *scratch) const {
    ScratchCursor cursor(scratch);
    float *scores = cursor.take(blockFloats), *keep = cursor.take(blockFloats);
    float *qColumns = cursor.take(paddedSize * blockQueries);
    float *outColumns = cursor.take(paddedSize * blockQueries);
    float *rows = cursor.take(blockKeys * paddedSize);

    // A finite start keeps a query that sees none of a block's keys clear of inf - inf.
    std::array<float, blockQueries> maxima, sums = {};
    maxima.fill(std::numeric_limits<float>::lowest());
    std::fill_n(outColumns, v.size * blockQueries, 0.F);
    gatherColumns(q, queries, qColumns);

    SampleBounds bounds = {};
    forEachBlock(queries, visibleKeys(queries, {0, keyCount}), [&](KeyRange keys) {
      multiplyIntoBlock(keyRows(k, queries, keys, rows), k.size, keys, qColumns, queries, scores);
      routines.advanceSoftmax(describeScores(scores, queries, keys, keep, bounds), maxima.data(),
                              sums.data(), outColumns, v.size);
      addToColumns(keyRows(v, queries, keys, rows), v.size, keys, scores, queries, outColumns);
    });

    std::array<float, blockQueries> inverseSums = {};
    float *queryLse = lseOf(queries);
    for (int64_t query = 0; query < queries.count; ++query) {
      queryLse[query] = maxima[query] + std::log(sums[query]);
      inverseSums[query] = sums[query] == 0 ? 0 : 1 / sums[query]; // a block may show it no key
    }
    for (int64_t element = 0; element < v.size; ++element)
      for (int64_t query = 0; query < blockQueries; ++query)
        outColumns[element * blockQueries + query] *= inverseSums[query];
    routines.transpose(matrixOf(outColumns, blockQueries),
                       out.at(queries.row, queries.head, queries.first), v.size, queries.count);
  }
};

} // namespace

std::unique_ptr<Command> prepareAttention(const schema::Attention &attention,
                                          const Context &context) {
  if (attention.cached() && attention.causal() && attention.q()->shape()->Get(1) == 1)
    return prepareDecodeAttention(attention, context);
  return std::make_unique<Attention>(attention, context);
}

} // namespace lfc::runtime::host
