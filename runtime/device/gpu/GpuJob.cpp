#include "runtime/device/gpu/GpuDevice.h"

#include "runtime/device/gpu/Collectives.h"
#include "runtime/ranks/SupervisorLink.h"

#include <algorithm>
#include <cstdlib>

namespace lfc::runtime::gpu {
namespace {

/// Messages pass through a small arena of the job's own, a piece at a time. Its stream has a high
/// priority, or they would wait for room behind a step that is running.
class GpuJob final : public Job {
public:
  GpuJob(const Binding &binding, int rank, int size, const ShareText &share)
      : ownRank(rank), rankCount(size),
        gpu(GpuInfo::ofThisRank(binding), stagingBytes, 0, Gpu::Priority::High),
        collectives(binding),
        communicator(collectives, share(rank == 0 ? collectives.makeId() : ""), size, rank) {}

  int rank() const override { return ownRank; }
  int size() const override { return rankCount; }

  void allGather(std::span<const std::byte> own, std::span<std::byte> all) override {
    size_t most = stagingBytes / rankCount;
    for (size_t done = 0; done < own.size(); done += most) {
      size_t piece = std::min(most, own.size() - done);
      gpu.upload(ownRank * piece, own.subspan(done, piece));
      communicator.allGather(gpu.at(ownRank * piece), gpu.at(0), piece, gpu.stream());
      if (piece == own.size())
        return gpu.download(0, all);
      for (int rank = 0; rank < rankCount; ++rank)
        gpu.download(rank * piece, all.subspan(rank * own.size() + done, piece));
    }
  }

  void send(int to, std::span<const std::byte> bytes) override {
    for (size_t done = 0; done < bytes.size(); done += stagingBytes) {
      size_t piece = std::min(stagingBytes, bytes.size() - done);
      gpu.upload(0, bytes.subspan(done, piece));
      communicator.send(gpu.at(0), piece, to, gpu.stream());
    }
    gpu.finish();
  }

  void receive(int from, std::span<std::byte> bytes) override {
    for (size_t done = 0; done < bytes.size(); done += stagingBytes) {
      size_t piece = std::min(stagingBytes, bytes.size() - done);
      communicator.receive(gpu.at(0), piece, from, gpu.stream());
      gpu.download(0, bytes.subspan(done, piece));
    }
  }

  /// A launcher ends the others when it sees the status.
  [[noreturn]] void abort(int status) override {
    abortIfSupervised(status);
    std::_Exit(status);
  }

private:
  static constexpr size_t stagingBytes = 4 << 20;

  int ownRank, rankCount;
  Gpu gpu;
  Collectives collectives;
  Communicator communicator;
};

} // namespace

std::unique_ptr<Job> openGpuJob(const schema::Artifact &artifact, int rank, int size,
                                const ShareText &share) {
  return std::make_unique<GpuJob>(Binding(*artifact.target()), rank, size, share);
}

} // namespace lfc::runtime::gpu
