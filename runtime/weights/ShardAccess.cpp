#include "runtime/weights/ShardAccess.h"

#include "runtime/weights/Narrowing.h"

#include <algorithm>
#include <bit>
#include <vector>

namespace lfc::runtime {
namespace {

template <typename Element>
std::vector<Element> downloadRun(Device &device, uint64_t shard, uint64_t first, size_t count) {
  std::vector<Element> run(count);
  device.download(shard + first * sizeof(Element), std::as_writable_bytes(std::span(run)));
  return run;
}

template <typename Element>
void uploadRun(Device &device, uint64_t shard, uint64_t first, const std::vector<Element> &run) {
  device.upload(shard + first * sizeof(Element), std::as_bytes(std::span(run)));
}

} // namespace

void uploadValues(Device &device, const TensorTable::Entry &entry, uint64_t first,
                  std::span<const float> values) {
  if (!entry.isBf16 && !entry.field)
    return device.upload(entry.shardOffset + first * sizeof(float), std::as_bytes(values));
  if (entry.field) {
    auto words = downloadRun<uint32_t>(device, entry.shardOffset, first, values.size());
    for (size_t at = 0; at < values.size(); ++at)
      words[at] = (words[at] & ~entry.field->mask()) | encodeField(*entry.field, values[at]);
    return uploadRun(device, entry.shardOffset, first, words);
  }

  std::vector<uint16_t> weights(values.size());
  if (entry.corrections) {
    auto words = downloadRun<uint32_t>(device, *entry.corrections, first, values.size());
    for (size_t at = 0; at < values.size(); ++at) {
      SplitMaster master = splitMaster(values[at]);
      weights[at] = master.weight;
      words[at] = (words[at] & ~correctionMask) | master.correction;
    }
    uploadRun(device, *entry.corrections, first, words);
  } else {
    std::ranges::transform(values, weights.begin(), roundToBf16);
  }
  uploadRun(device, entry.shardOffset, first, weights);
}

void downloadValues(Device &device, const TensorTable::Entry &entry, uint64_t first,
                    std::span<float> values) {
  device.download(entry.corrections.value_or(entry.shardOffset) + first * sizeof(float),
                  std::as_writable_bytes(values));
  if (entry.field)
    for (float &value : values)
      value = decodeField(*entry.field, std::bit_cast<uint32_t>(value));
  if (!entry.corrections)
    return;
  auto weights = downloadRun<uint16_t>(device, entry.shardOffset, first, values.size());
  for (size_t at = 0; at < values.size(); ++at)
    values[at] = joinMaster({weights[at], std::bit_cast<uint32_t>(values[at]) & correctionMask});
}

} // namespace lfc::runtime
