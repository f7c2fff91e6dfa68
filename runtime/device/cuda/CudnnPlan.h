// One pass of attention as a graph of cuDNN's, with the engines that can run it.

#pragma once

#include "runtime/device/gpu/base/PlanKey.h"

#include <array>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>

struct cudnnContext; // NOLINT(readability-identifier-naming)

namespace lfc::runtime::gpu {

/// The numbers by which a graph knows its tensors; 0 would stand for none.
struct Port {
  enum : int64_t {
    Q = 1,
    K,
    V,
    Out,
    Lse,
    DOut,
    Dq,
    Dk,
    Dv,
    Seed,         ///< i64, for dropout
    Offset,       ///< i64, likewise
    QueryLengths, ///< i32 [batch]
    KeyLengths,   ///< i32 [batch]
    Slopes,       ///< f32 [heads], for ALiBi
    Bias,         ///< bf16, added to the scores of all heads
    /// Plus a ragged tensor's port: i64 [batch + 1], the elements before each of its sequences.
    Starts
  };
};
using PortAddresses = std::unordered_map<int64_t, void *>;

/// All that a plan depends on.
struct CudnnProblem {
  /// In cuDNN's order, [batch, heads, sequence, size].
  struct Tensor {
    std::array<int64_t, 4> sizes{}, strides{};
  };
  /// Where a causal mask's diagonal lies: from the first query and key, or from the last.
  enum class Diagonal { None, TopLeft, BottomRight };

  /// Those of `Q` to `Dv` and `Bias` that the pass has.
  std::map<int64_t, Tensor> tensors;
  bool isBackward = false, deterministic = false, hasLengths = false, alibi = false;
  Diagonal diagonal = Diagonal::None;
  int64_t window = 0;
  /// If not 0, the tensors are ragged, and their sequences have at most so many tokens together.
  int64_t raggedTokens = 0;
  float scale = 1, softcap = 0, dropout = 0;
  uint64_t workspaceBytes = 0;

  /// Equal for both passes of an attention, at any length.
  PlanKey kind() const;
  PlanKey key() const;
};

class CudnnPlan {
public:
  virtual ~CudnnPlan() = default;

  /// They come in the order of cuDNN's heuristics.
  virtual int64_t engineCount() const = 0;
  /// Compiles an engine. Returns why it cannot be used, or nothing.
  virtual std::string build(int64_t engine) = 0;
  /// The chip that a built engine's kernel was written for, such as `sm90`; or empty, if the
  /// kernel's name does not tell.
  virtual std::string familyOf(int64_t engine) const = 0;
  /// Adds the graph's own tensors to `addresses`.
  virtual void run(int64_t engine, PortAddresses &addresses, void *workspace) const = 0;
};

class CudnnPlanner {
public:
  virtual ~CudnnPlanner() = default;

  /// Throws std::runtime_error with cuDNN's reason if that refuses the graph.
  virtual std::unique_ptr<CudnnPlan> plan(const CudnnProblem &problem) = 0;
};

/// `library` is what dlopen gave for cuDNN.
std::unique_ptr<CudnnPlanner> openCudnnPlanner(void *library, cudnnContext *handle);

} // namespace lfc::runtime::gpu
