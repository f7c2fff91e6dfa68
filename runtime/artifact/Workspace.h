// Upper bounds on the scratch memory of a GPU's libraries. The compiler plans this much; the
// runtime picks among the algorithms that fit, and refuses the artifact at load if none does.

#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>

namespace lfc::schema {

constexpr uint64_t gemmWorkspaceBytes = 32 << 20;

/// The rows of a grouped matmul's operands are multiples of so many elements.
constexpr int64_t groupedGemmColumns = 8;

/// For a table of the groups, a row of zeros, and each multiprocessor's TMA descriptors.
constexpr uint64_t groupedGemmWorkspaceBytes(uint64_t groups, uint64_t aColumns,
                                             uint64_t cColumns) {
  return 80 * groups + 2 * (aColumns + cColumns) + (256 << 10);
}

/// How cuDNN keeps the samples of packed sequences apart. docs/attention.md explains both ways.
enum class Packing { None, Ragged, Masked };

/// A grid has fewer than 2^16 blocks along cuDNN's batch, so more slots take further calls.
constexpr uint64_t slotsPerCall = 4096;
/// So that a sequence's mask has fewer than 2^31 elements.
constexpr uint64_t longestMaskedSequence = 32768;

/// What decides how cuDNN runs an attention, and in how much memory. Both passes of an attention
/// have the same, so they agree on the layout of its lse.
struct AttentionCall {
  uint64_t batch, length, heads, kvHeads, keySize, valueSize;
  bool causal = true, hasSpans = false, isCached = false, hasDropout = false, deterministic = false;

  /// `ragged` is the description's `attention.ragged`. With other head sizes, the ragged backward
  /// pass takes memory for slots x longest tokens. Images have no useful bound on their slots.
  Packing packing(std::span<const std::string> ragged) const {
    auto takes = [&](const char *use) { return std::ranges::find(ragged, use) != ragged.end(); };
    bool isRagged = takes("plain") && (!hasDropout || takes("dropout")) &&
                    (!deterministic || takes("deterministic")) && causal && keySize % 16 == 0 &&
                    valueSize % 16 == 0;
    return !hasSpans ? Packing::None : isRagged ? Packing::Ragged : Packing::Masked;
  }

  /// What either pass needs. It holds for any shorter length, and for any count of samples.
  uint64_t forwardBytes(Packing packing) const {
    uint64_t bytes = 4 << 20, scores = batch * paddedLength() * paddedLength();
    if (packing == Packing::Ragged) // our offsets and lengths, and cuDNN's TMA descriptors
      return bytes + 96 * batch * length + 512 * std::min(batch * length, slotsPerCall);
    if (packing == Packing::Masked)
      bytes += 2 * scores;
    if (hasDropout) // on sm_100, a bit for each score
      bytes += heads * scores / 8;
    if (isCached) // the lengths, and the f32 sums of up to 16 parts of the keys
      bytes += batch * (8 + heads * (valueSize + 2) * 4 * 16);
    return bytes;
  }

  /// cuDNN keeps two statistics a token and head, and f32 sums of dq and of each query head's dk
  /// and dv. Ragged gradients, and q, have dense copies. Others, to be deterministic, store each
  /// score's gradient in bf16.
  uint64_t backwardBytes(Packing packing) const {
    uint64_t paddedSize = (keySize + 63) / 64 * 64, tokenBytes = heads * (2 + 3 * paddedSize) * 4;
    if (packing == Packing::Ragged)
      tokenBytes += 2 * (2 * heads * keySize + kvHeads * (keySize + valueSize));
    else if (deterministic)
      tokenBytes += 2 * heads * paddedLength();
    return forwardBytes(packing) + batch * paddedLength() * tokenBytes;
  }

  uint64_t paddedLength() const { return (length + 127) / 128 * 128; }
};

} // namespace lfc::schema
