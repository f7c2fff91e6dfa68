#include "runtime/weights/FilePlan.h"

#include "runtime/ranks/Mesh.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace lfc::runtime {
namespace {

std::map<int, std::vector<size_t>> tensorsByPipelineRank(const TensorTable &table) {
  std::map<int, std::vector<size_t>> groups;
  for (size_t index = 0; index < table.entries.size(); ++index) {
    uint32_t bucket = table.entries[index].parameter->bucket();
    const auto &homes = *table.artifact->buckets()->Get(bucket)->pipeline_ranks();
    groups[static_cast<int>(*std::min_element(homes.begin(), homes.end()))].push_back(index);
  }
  return groups;
}

} // namespace

std::vector<PlannedFile> planFiles(const TensorTable &table, const SaveLimits &limits) {
  auto pipelineRanks = static_cast<int>(table.artifact->programs()->size());
  int64_t width = rankCount(*table.artifact) / pipelineRanks;
  int64_t mostWriters = std::clamp<int64_t>(limits.writers / pipelineRanks, 1, width);

  std::vector<PlannedFile> files;
  for (const auto &[pipelineRank, tensors] : tensorsByPipelineRank(table)) {
    std::vector<uint64_t> sizes;
    for (size_t tensor : tensors)
      sizes.push_back(elementCount(table.entries[tensor].shape) * sizeof(float));
    uint64_t total = std::reduce(sizes.begin(), sizes.end());
    auto writers =
        static_cast<int>(std::clamp<uint64_t>(total / limits.writerBytes, 1, mostWriters));
    std::vector<int> shares = shareOut(sizes, writers);

    uint64_t filled = 0;
    for (size_t index = 0; index < tensors.size(); ++index) {
      // Evenly spaced ranks are on as many hosts as can be.
      auto writer = static_cast<int>(pipelineRank * width + shares[index] * width / writers);
      if (files.empty() || files.back().writer != writer ||
          filled + sizes[index] > limits.fileBytes) {
        files.push_back({.writer = writer});
        filled = 0;
      }
      files.back().tensors.push_back(tensors[index]);
      filled += sizes[index];
    }
  }
  if (files.empty())
    files.emplace_back(); // a set without tensors is still a file
  for (size_t index = 0; index < files.size(); ++index)
    files[index].name = safetensorsName(table.stem, index, files.size());
  return files;
}

} // namespace lfc::runtime
