// What the compiler knows of a machine. This header needs no MLIR.

#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace lfc::codegen {

/// The processor that runs host code: CPU kernels, or a GPU's kernels under emulation.
struct HostDescription {
  std::string architecture; ///< `x86_64` or `aarch64`
  std::string triple;
  std::string cpu; ///< LLVM's name
  std::vector<std::string> features;
  int64_t vectorBytes = 16;
};

/// Each architecture's levels, the best first.
std::vector<HostDescription> hostLevels();
/// The best of those that this machine has.
std::optional<HostDescription> detectHost();

/// How kernels become what a driver loads.
struct CodeDescription {
  enum class Route { None, Nvvm, Rocdl, Source };
  Route route = Route::None;
  std::string features; ///< LLVM's
  /// For source. Where a spelling is empty, the prelude's own serves.
  std::vector<std::string> headers;
  std::string bf16Type, bf16Rounding, shuffle;
  /// The MMA instruction: a C++ statement, or for ROCDL an intrinsic's name.
  std::string mma;
};

/// A place in a matrix, or a step between two.
struct Offset {
  int64_t row = 0, column = 0;

  Offset operator+(Offset other) const { return {row + other.row, column + other.column}; }
  Offset transposed() const { return {column, row}; }
  bool operator==(const Offset &) const = default;
};

/// What each bit of a lane's number, and of an element's place in its registers, adds to that
/// element's row and column.
struct FragmentLayout {
  std::vector<Offset> lanes, registers;

  /// The sum of those `steps` whose bits are set in `number`.
  static Offset placeOf(std::span<const Offset> steps, int64_t number) {
    Offset place;
    for (size_t bit = 0; bit < steps.size(); ++bit)
      if (number >> bit & 1)
        place = place + steps[bit];
    return place;
  }
  int64_t size() const { return int64_t{1} << registers.size(); }
};

/// One warp's tensor-core instruction: c[m, n] += a[m, k] x b[n, k]^T, in f32 from bf16.
struct MmaDescription {
  int64_t m = 0, n = 0, k = 0;
  FragmentLayout a, b, c;
  /// NVIDIA's instructions around it.
  bool hasLdmatrix = false, hasCpAsync = false, hasWgmma = false, hasTma = false;
  /// Whether it has a twin for E4M3, of which a pair along k takes each bf16's place.
  bool hasFp8 = false;
};

/// A file of codegen/targets, or a user's. docs/porting.md explains it.
struct GpuDescription {
  std::string chip; ///< `sm_90`
  int64_t warpWidth = 32;
  int64_t maxBlockThreads = 1024;
  int64_t sharedBytes = 0; ///< that a block may declare statically
  /// That a block may ask for at its launch, in all; 0 where it cannot.
  int64_t dynamicSharedBytes = 0;
  int64_t multiprocessors = 0;
  uint64_t usableBytes = 0;
  /// What the collective library keeps outside the arena: for each communicator, and for each peer
  /// on the same host to which that sends directly.
  uint64_t communicatorBytes = 0, peerBytes = 0;
  double peakF32Flops = 0;
  double peakBf16Flops = 0; ///< 0 without bf16 tensor cores
  double peakFp8Flops = 0;
  std::string fp8Encoding = "e4m3";
  /// Whether the library multiplies FP8 with a scale for each tensor.
  bool hasFp8Tensors = false;
  /// Whether it also takes a scale for each block, in grouped matmuls too.
  bool hasFp8Blocks = false;
  bool hasGemmLibrary = false;
  /// Whether that adds a matmul to any matrix, and not just to a dense copy of one.
  bool hasStridedAddends = false;
  bool hasGroupedGemmLibrary = false;
  /// Whether that library leaves the chip's fastest tensor core instructions unused.
  bool groupedGemmIsDated = false;
  bool hasAttentionLibrary = false;
  /// Whether that one takes keys of 192 with values of 128, beside heads of up to 128.
  bool hasLatentAttention = false;
  /// Whether its backward pass, where the keys fill half of their last tile of 128 and no causal
  /// mask hides the rest, gives NaN to a query whose scores are all below -88.
  bool leavesHalfTileUnmasked = false;
  /// Absent where lfc's own kernels cannot use tensor cores.
  std::optional<MmaDescription> mma;
  CodeDescription code;
  /// The whole description by dotted keys, which an artifact carries for the runtime.
  std::map<std::string, std::vector<std::string>, std::less<>> settings;

  int64_t mostSharedBytes() const { return std::max(sharedBytes, dynamicSharedBytes); }
  /// Of communicators that each send directly to so many peers.
  uint64_t memoryOfCommunicators(std::span<const int64_t> peers) const;
};

/// `Loadable` is what an artifact holds: a shared object, what a driver loads, or source for a
/// vendor's compiler. `Llvm` is optimised LLVM IR, `Source` is C++, and `Ptx` is what ptxas gets.
enum class KernelForm { Loadable, Llvm, Source, Ptx };

/// A CPU has only `host`, a GPU only `gpu`, and an emulated GPU both.
struct Target {
  std::string name;
  std::optional<HostDescription> host;
  std::optional<GpuDescription> gpu;

  bool isEmulated() const { return host && gpu; }
};

} // namespace lfc::codegen
