#pragma once

#include "test/gpu/Harness.h"

namespace lfc::test {

/// A task of exec commands on an emulated GPU, whose matmuls are fused and run on tensor cores as
/// `kernels=own` has it. All its kernels are compiled together, at the first `run`. Whatever fails
/// throws a `std::runtime_error` that holds the diagnostics.
class Task {
public:
  /// With few `multiprocessors`, small matmuls get large tiles.
  Task(const std::string &chip, int64_t multiprocessors);
  ~Task();

  struct Placement {
    /// An allocation, which nothing reads after the task.
    bool isTemporary = false;
    /// From a multiple of 16 bytes.
    int64_t skippedElements = 0;
  };
  /// Declares the view `%name`, of the type `!name`, in `%name_bytes`. The tensor outlives the
  /// task.
  void declare(const std::string &name, Tensor &tensor, Placement placement);
  void declare(const std::string &name, Tensor &tensor) { declare(name, tensor, {}); }
  void addKernels(const std::string &text);
  void addCommands(const std::string &text);
  /// The value of each extent that has this name.
  void setExtent(const std::string &name, int32_t filled);

  std::vector<Engine> engines() const;
  /// Returns how many kernels it launched. Unless `fused`, only the commands that `fuse-matmuls`
  /// wraps run, each on its own.
  size_t run(Engine engine = Engine::Emulator, bool fused = true);

private:
  struct State;
  std::unique_ptr<State> state;
};

/// The chips whose MMA instructions the emulator has, one for each kind.
inline const std::vector<std::string> tensorCoreChips = {"cuda:sm_80", "cuda:sm_90", "rocm:gfx942",
                                                         "musa:mp_22", "maca:xcore1000"};

} // namespace lfc::test
