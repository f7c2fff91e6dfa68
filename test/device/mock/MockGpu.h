// A GPU made of host memory. Its work is put off until the host waits for it, which is the latest
// that a real one might run it, and so the hardest on code that forgets to wait.

#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

struct CUstream_st; // NOLINT(readability-identifier-naming)

namespace lfc::test::mock {

struct LaunchSize {
  unsigned blocks, threads, sharedBytes;
};

/// Plays a kernel that nvcc compiled. It is given the launch's one argument, and returns the work.
using StandIn = std::function<std::function<void()>(LaunchSize, const void *)>;

struct Gpu {
  bool present = true, driverWorks = true;
  int count = 1;
  int major = 9, minor = 0, multiprocessors = 132;
  std::map<std::string, StandIn> standIns;
  uint64_t totalBytes = uint64_t{80} << 30;
  /// What the driver says is free, if not all.
  std::optional<uint64_t> freeBytes;
  /// If set, it is given each kernel to run, and can make it go wrong.
  std::function<void(const std::function<void()> &)> tamper;
  /// If set, it is called wherever the host may block.
  std::function<void()> onBlocking;
  void *lastAllocation = nullptr;
  /// What cuDNN's engines ask for, in the order that it offers them. The first is not
  /// deterministic.
  std::vector<int64_t> engineWorkspaces = {0, 0};
  /// How long each of those takes, and each algorithm that cuBLASLt offers.
  std::map<int64_t, double> engineSeconds;
  std::vector<double> algorithmSeconds = {0};
  /// The parts into which those algorithms split k, if they may.
  std::map<int64_t, uint64_t> algorithmParts;
  /// 0 for that of the headers.
  size_t cudnnVersion = 0;
  bool communicatorsFit = true;
  /// Which goes first where both communication and other work could run.
  bool communicatesFirst = false;

  int liveHandles = 0, handlesMade = 0;
  int graphLaunches = 0, eagerLaunches = 0, waits = 0, plans = 0;
  /// That NCCL has made.
  int connections = 0;
  int64_t lastEngine = -1, lastAlgorithm = -1;
  double clock = 0;
  int retainedGpu = -1;
  /// A kernel has faulted, so every wait fails.
  bool hasFaulted = false;
  /// Of each tensor map in turn: its type, sizes, strides, box, swizzle and fill.
  std::vector<std::vector<uint64_t>> tensorMaps;
};
extern Gpu gpu;
/// NCCL's communicators then have an asynchronous error.
extern std::atomic<bool> linksAreBroken;

inline void noteBlocking() {
  if (gpu.onBlocking)
    gpu.onBlocking();
}

/// Captures a kernel, or queues it.
void launch(CUstream_st *stream, std::function<void()> kernel);
/// The same for work that is no kernel.
void queue(CUstream_st *stream, std::function<void()> work);
/// The same for work that needs other processes. It is tried until it returns true.
void communicate(CUstream_st *stream, std::function<bool()> attempt);
void finishAll();

bool isCapturing(CUstream_st *stream);
bool hasContext();

/// Whether the bytes lie in memory from cuMemAlloc.
bool isOnDevice(const void *pointer, uint64_t bytes);

template <typename Object>
Object *create(Object object = {}) {
  ++gpu.liveHandles, ++gpu.handlesMade;
  return new Object(std::move(object));
}

template <typename Object>
void destroy(Object *object) {
  --gpu.liveHandles;
  delete object;
}

} // namespace lfc::test::mock
