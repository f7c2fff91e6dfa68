// Attention and its gradients by their definitions, one score at a time and in double precision.

#pragma once

#include "test/gpu/AttentionKernels.h"

#include <array>
#include <functional>

namespace lfc::test {

/// Drawn operands, and results that start as NaNs.
struct AttentionData {
  AttentionData(const AttentionSetup &setup, unsigned seed);

  void runForward(Kernels &kernels, const AddedAttention &added, Engine engine = Engine::Emulator);
  void runBackward(Kernels &kernels, const AddedAttention &added, Engine engine = Engine::Emulator);

  AttentionSetup setup;
  Tensor q, k, v, dOut, out, lse, dq, dk, dv;
  /// Key, step and first sequence. The sequence is so late that counters pass 2^32.
  std::array<uint32_t, 8> random = {0xa4093822, 0x299f31d0, 7, 3'000'001};
  std::vector<int32_t> origin, spans;

private:
  std::vector<void *> forwardArguments();
  void run(Kernels &kernels, const char *prefix, std::vector<void *> arguments, int64_t workspace,
           Engine engine);
};

/// A mask and a score function, which go by positions in the sample.
struct AttentionRules {
  /// Those that the settings name.
  static AttentionRules of(const AttentionSetup &setup);

  std::function<bool(int64_t query, int64_t key)> sees;
  std::function<double(double score, int64_t head, int64_t query, int64_t key)> score;
};

struct AttentionReference {
  struct Result {
    explicit Result(const Tensor &like) : values(like.size), magnitudes(like.size) {}

    std::vector<double> values;
    /// The sum of the sizes of each element's terms, which its rounding errors go by.
    std::vector<double> magnitudes;
  };

  /// Like the kernels, the backward pass reads `data.out`, which may have been rounded.
  AttentionReference(const AttentionData &data, const AttentionRules &rules);

  Result out, lse, dq, dk, dv;
};

/// Runs both passes on each engine, and compares all their results with the reference's.
void expectAttention(const AttentionSetup &setup, const Machine &machine,
                     const AttentionChoice &choice, unsigned seed = 0,
                     const std::optional<AttentionRules> &rules = std::nullopt);

} // namespace lfc::test
