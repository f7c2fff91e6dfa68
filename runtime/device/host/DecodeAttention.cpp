// Attention for one new token a sequence. A work item reads a KV head's cache once, where it lies,
// for all its query heads.

#include "runtime/device/host/AttentionBlocks.h"

namespace lfc::runtime::host {
namespace {

class DecodeAttention final : public Command, AttentionBlocks {
public:
  using AttentionBlocks::AttentionBlocks;

  int64_t scratchFloats() const override { return group * (2 * paddedSize + scoreStride); }

  void run(Workers &workers) const override {
    workers.forEach(batch * kvHeads, [&](int64_t item, float *scratch) {
      attend(item / kvHeads, item % kvHeads, scratch);
    });
  }

private:
  void attend(int64_t row, int64_t kvHead, float *scratch) const {
    const KeyRange keys = visibleKeys({row, kvHead * group, 0, 1}, {0, keyCount});
    const int64_t count = std::max<int64_t>(0, keys.count()),
                  stride = roundUp(count, routines.lanes);
    ScratchCursor cursor(scratch);
    float *queries = cursor.take(group * paddedSize), *sums = cursor.take(group * paddedSize);
    float *scores = cursor.take(group * stride);
    std::fill(sums, scores + group * stride, 0.F);
    for (int64_t head = 0; head < group; ++head)
      routines.copy(q.at(row, kvHead * group + head, 0), matrixOf(queries + head * paddedSize, 0),
                    1, q.size);
    if (count > 0)
      routines.multiplyThin({group, count, k.size, queries, paddedSize,
                             k.at(row, kvHead, keys.begin), true, scores, stride});
    for (int64_t head = 0; head < group; ++head) {
      const QueryBlock query{row, kvHead * group + head, 0, 1};
      *lseOf(query) = routines.takeSoftmax(describeRow(scores + head * stride, query, count));
    }
    if (count > 0)
      routines.multiplyThin({group, v.size, count, scores, stride, v.at(row, kvHead, keys.begin),
                             false, sums, paddedSize});
    for (int64_t head = 0; head < group; ++head)
      routines.copy(matrixOf(sums + head * paddedSize, 0), out.at(row, kvHead * group + head, 0), 1,
                    v.size);
  }

  const int64_t group = heads / kvHeads, scoreStride = roundUp(keyCount, routines.lanes);
};

} // namespace

std::unique_ptr<Command> prepareDecodeAttention(const schema::Attention &attention,
                                                const Context &context) {
  return std::make_unique<DecodeAttention>(attention, context);
}

} // namespace lfc::runtime::host
