#pragma once

#include "runtime/device/gpu/base/KernelLibrary.h"

namespace lfc::runtime::gpu {

/// 0 turns the first load's checks off, of the libraries and of replacements.
inline constexpr const char *checkVariable = "LFC_CHECK_LIBRARIES";

/// A matmul, a grouped matmul, or a pass of attention.
bool isLibraryCall(const schema::Command &command);

/// The vendor's libraries for arithmetic, each opened when a command first needs it. It must
/// outlive the commands that it prepares, and their graphs.
class Libraries {
public:
  struct Options {
    bool deterministic = false;
    /// Whether collectives may run beside the calls.
    bool besideCollectives = false;
  };

  Libraries(const Gpu &gpu, Tuner &tuner, Options options)
      : options(options), gpu(gpu), tuner(tuner) {}

  /// Leaves the arena alone, so it may come between steps. The command must outlive the result.
  /// Throws InputError if its library is missing or cannot do it.
  Enqueue prepare(const schema::Command &call);

  /// For a call that has been prepared: its library's name, for people, and what tells that
  /// library's files from those of another version.
  std::string nameFor(const schema::Command &call) const;
  const std::string &stampFor(const schema::Command &call) const;

  const Options options;

private:
  bool hasPlainBlas() const { return gpu.info.binding().lists("products.library", "blas"); }
  std::unique_ptr<KernelLibrary> openFor(const schema::Command &call) const;

  const Gpu &gpu;
  Tuner &tuner;
  /// Both by name.
  std::map<std::string, std::unique_ptr<KernelLibrary>> opened;
  std::map<std::string, std::string> stamps;
};

/// For `Gemm`: any BLAS in the manner of cuBLAS, bound by the target's description.
std::unique_ptr<KernelLibrary> openBlas(const Gpu &gpu);

/// Compares each kind of library call in the tasks with the host's routines, on a small case and
/// under each algorithm that the library offers for it. Throws InputError on a difference. A kind
/// that has passed is noted in the cache, for this GPU, driver, library and runtime.
///
/// `libraries` has prepared the tasks. The cases have an arena and plans of their own.
void checkLibraries(const GpuInfo &info, const Libraries &libraries,
                    const std::vector<const schema::Task *> &tasks);

} // namespace lfc::runtime::gpu
