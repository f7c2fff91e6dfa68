#include "runtime/weights/FilePlan.h"

#include "runtime/artifact/Mesh.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace lfc::runtime {
namespace {

/// Indices into the table, by rank.
using Groups = std::map<int, std::vector<size_t>>;

/// A stack's first matrix counts for all of it.
uint64_t bytesOf(const TensorTable::Entry &entry) {
  return entry.beginsTensor() ? elementCount(entry.inFiles().shape) * sizeof(float) : 0;
}

Groups parametersByPipelineRank(const TensorTable &table) {
  Groups groups;
  for (size_t index = 0; index < table.entries.size(); ++index)
    if (const schema::Parameter *parameter = table.entries[index].parameter) {
      const auto &homes = *table.artifact->buckets()->Get(parameter->bucket())->pipeline_ranks();
      groups[static_cast<int>(*std::min_element(homes.begin(), homes.end()))].push_back(index);
    }
  return groups;
}

Groups tensorsByWriter(const TensorTable &table, const SaveLimits &limits) {
  auto pipelineRanks = static_cast<int>(table.artifact->programs()->size());
  int64_t width = rankCount(*table.artifact) / pipelineRanks;
  int64_t mostWriters = std::clamp<int64_t>(limits.writers / pipelineRanks, 1, width);

  Groups groups;
  for (const auto &[pipelineRank, tensors] : parametersByPipelineRank(table)) {
    std::vector<uint64_t> sizes;
    for (size_t tensor : tensors)
      sizes.push_back(bytesOf(table.entries[tensor]));
    uint64_t total = std::reduce(sizes.begin(), sizes.end());
    auto writers =
        static_cast<int>(std::clamp<uint64_t>(total / limits.writerBytes, 1, mostWriters));
    std::vector<int> shares = shareOut(sizes, writers);
    // Evenly spaced ranks are on as many hosts as can be.
    int writer = 0;
    for (size_t index = 0; index < tensors.size(); ++index) {
      if (table.entries[tensors[index]].beginsTensor())
        writer = static_cast<int>(pipelineRank * width + shares[index] * width / writers);
      groups[writer].push_back(tensors[index]);
    }
  }
  for (size_t index = 0; index < table.entries.size(); ++index)
    if (const SpareTensor *spare = table.entries[index].spare)
      groups[spare->keeper].push_back(index);
  return groups;
}

} // namespace

std::vector<PlannedFile> planFiles(const TensorTable &table, const SaveLimits &limits) {
  if (table.needsOneFile) {
    std::vector<size_t> all(table.entries.size());
    std::iota(all.begin(), all.end(), 0);
    return {{safetensorsName(table.stem, 0, 1), 0, all}};
  }
  std::vector<PlannedFile> files;
  uint64_t filled = 0;
  for (const auto &[writer, tensors] : tensorsByWriter(table, limits))
    for (size_t tensor : tensors) {
      uint64_t bytes = bytesOf(table.entries[tensor]);
      if (files.empty() || files.back().writer != writer ||
          (table.entries[tensor].beginsTensor() && filled + bytes > limits.fileBytes)) {
        files.push_back({.writer = writer});
        filled = 0;
      }
      files.back().tensors.push_back(tensor);
      filled += bytes;
    }
  if (files.empty())
    files.emplace_back(); // a set without tensors is still a file
  for (size_t index = 0; index < files.size(); ++index)
    files[index].name = safetensorsName(table.stem, index, files.size());
  return files;
}

} // namespace lfc::runtime
