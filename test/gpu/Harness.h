// Builds GPU kernels, compiles them and runs them under emulation, without showing MLIR to the
// tests.

#pragma once

#include "test/gpu/Tensor.h"

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace lfc::test {

struct Machine {
  int64_t warpWidth = 32;
  int64_t multiprocessors = 132;
  std::string chip = "sm_90";
  /// A real description, such as `cuda:sm_80`, in the place of all the above.
  std::string target;
};

/// What runs a kernel: the emulator, or the PTX interpreter with one order of asynchronous work.
enum class Engine { Emulator, EarlyPtx, LatePtx };
const char *nameOf(Engine engine);

struct GemmOptions {
  bool transposeA = false;
  bool transposeB = false;
  bool accumulate = false;
};

struct GroupedGemmOptions {
  bool transposeB = false;
  bool sumsRows = false;
  bool accumulate = false;
};

/// A module of kernels for a GPU, by default one with 28 KiB of shared memory. Whatever fails
/// throws a `std::runtime_error` that holds the diagnostics.
class Kernels {
public:
  explicit Kernels(const Machine &machine = {});
  ~Kernels();

  /// A kernel from MLIR's text: its arguments and attributions, and its body, in which %thread,
  /// %block and %id (the thread's number in the grid) are defined.
  void add(const std::string &name, int64_t blocks, int64_t threads, const std::string &signature,
           const std::string &body);
  void addGemm(const Tensor &a, const Tensor &b, const Tensor *bias, const Tensor &c,
               const GemmOptions &options);
  void addGroupedGemm(const Tensor &a, const Tensor &b, const Tensor &offsets, const Tensor &c,
                      const GroupedGemmOptions &options);
  void addDispatch(const Tensor &ids, int64_t groups);
  /// A plain, causal `attention` and its `backward` kernels, with all tensors like `heads`.
  void addAttention(const Tensor &heads);
  void addScatterAdd(const Tensor &rows, const Tensor &ids, const Tensor &table, int64_t skippedId);
  /// The generated kernels, at sizes that pass 2^32 elements.
  void addHugeKernels();

  std::string source();
  std::string ptx();
  std::string cubin();
  std::string hsaco();
  /// Compiles the emulated library and opens it; `run` does so if need be.
  void load();
  /// Runs in order the kernels whose names start with `prefix`, each on two threads at once.
  void run(const std::string &prefix, const std::vector<void *> &arguments,
           Engine engine = Engine::Emulator);
  /// Those that can run this machine's kernels here.
  std::vector<Engine> engines() const;

  /// In HarnessState.h.
  struct State;
  std::unique_ptr<State> state;
};

/// Compiles the `exec.kernel` in `text` for a CPU or an emulated target, and runs it. Returns the
/// size of its grid.
int64_t runFusion(const std::string &target, const std::string &text,
                  const std::vector<void *> &arguments);

/// Empty where there is none.
std::string cudaToolkit();

/// Sets an environment variable for as long as it lives.
class ScopedVariable {
public:
  ScopedVariable(const char *name, const std::string &value);
  ~ScopedVariable();

private:
  const char *name;
  std::unique_ptr<std::string> before;
};

/// A file that is removed with this object.
class TemporaryFile {
public:
  TemporaryFile(const std::string &suffix, const std::string &contents);
  ~TemporaryFile();

  std::string path;
};

/// A program's exit status.
int runProgram(const std::vector<std::string> &command);

} // namespace lfc::test
