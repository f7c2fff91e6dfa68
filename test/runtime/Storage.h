// Artifacts that only store tensors, and devices that only hold them.

#pragma once

#include "runtime/artifact/ArtifactFile.h"
#include "runtime/device/Device.h"

#include <vector>

namespace lfc::test {

/// Builds on the toy artifact. The mesh's first axis is the pipeline's.
class StorageBuilder {
public:
  explicit StorageBuilder(const std::vector<uint32_t> &mesh = {1});

  void addBucket(std::vector<uint32_t> pipelineRanks, std::vector<uint32_t> shardAxes);
  /// Puts it in the newest bucket, `gap` elements after the one before.
  schema::ParameterT &addParameter(const std::string &name, const std::vector<int64_t> &shape,
                                   const std::vector<schema::CutT> &cuts = {}, uint64_t gap = 0);
  /// Lays out the arena, with each bucket's masters followed by one state, `exp_avg`.
  runtime::ArtifactFile finish();

  int countOver(const std::vector<uint32_t> &axes) const;
  /// A rank's arena, worked out one element at a time. Element i of parameter p is
  /// `valueOf(p, i)`, and its state the negative of that.
  std::vector<float> arenaOf(int rank) const;
  static float valueOf(size_t parameter, uint64_t index) {
    return static_cast<float>(1 + index) + static_cast<float>(parameter) / 64;
  }

  schema::ArtifactT artifact;

private:
  int64_t positionOver(int rank, const std::vector<uint32_t> &axes) const;

  std::vector<uint64_t> bucketElements;
};

struct MemoryDevice : runtime::Device {
  explicit MemoryDevice(std::vector<float> values) : values(std::move(values)) {}

  void upload(uint64_t offset, std::span<const std::byte> bytes) override;
  void download(uint64_t offset, std::span<std::byte> bytes) override;
  void setExtents(std::span<const uint32_t>, uint64_t) override {}
  void invoke(const schema::Invocation &) override {}
  std::shared_ptr<std::byte> allocateHostMemory(uint64_t) override { return nullptr; }
  uint64_t allocatedBytes() const override { return 0; }
  double peakFlops() const override { return 0; }
  std::string name() const override { return "memory"; }
  std::vector<runtime::Timing> measure(const std::function<void()> &) override { return {}; }
  double measureCopyRate() override { return 0; }

  std::vector<float> values;
  uint64_t downloadedBytes = 0;
};

} // namespace lfc::test
