// What a description says of its attention library. This header needs no MLIR.

#pragma once

#include "codegen/targets/Target.h"
#include "runtime/artifact/Workspace.h"

namespace lfc::codegen {

/// The list at `attention.NAME`, which is empty if that is absent.
inline std::span<const std::string> attentionList(const GpuDescription &gpu,
                                                  const std::string &name) {
  auto found = gpu.settings.find("attention." + name);
  return found == gpu.settings.end() ? std::span<const std::string>() : found->second;
}

inline schema::Packing packingOf(const schema::AttentionCall &call, const GpuDescription &gpu) {
  return call.packing(attentionList(gpu, "ragged"));
}

/// Whether a micro-batch is best laid out as one sequence, whose attention is `packed`. If not,
/// each sample should keep a sequence of its own, with no spans, which the library takes more
/// cheaply: it takes no spans in a ring, and a mask, like the scores that a deterministic backward
/// pass stores, grows with the square of the length.
inline bool prefersPackedSamples(const GpuDescription &gpu, const schema::AttentionCall &packed,
                                 bool hasRing) {
  constexpr uint64_t longestCheapMask = 16384; // 512 MiB
  if (!gpu.hasAttentionLibrary)
    return true;
  bool hasCheapMask = !packed.deterministic && packed.length <= longestCheapMask &&
                      std::ranges::count(attentionList(gpu, "backward"), "mask") > 0;
  return !hasRing && (packingOf(packed, gpu) == schema::Packing::Ragged || hasCheapMask);
}

} // namespace lfc::codegen
