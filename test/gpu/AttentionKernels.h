// Adds attention's kernels, plain or on tensor cores, to the harness.

#pragma once

#include "test/gpu/Harness.h"

#include <optional>

namespace lfc::test {

/// The settings are those of `Attention` in Artifact.fbs.
struct AttentionSetup {
  int64_t batch = 1, queries = 1, heads = 1, kvHeads = 1, size = 16, valueSize = size;
  /// The length of a KV cache, or 0.
  int64_t cache = 0;
  Element element = Element::Bf16;
  /// The elements between one head's vector and the next, and whether tensors start at 16 bytes.
  int64_t padding = 0;
  bool isAligned = true;

  float scale = 1;
  bool causal = true;
  int64_t window = 0, chunk = 0;
  float softcap = 0;
  bool alibi = false;
  /// Where not empty, the text of a function that takes the place of those settings.
  std::string maskFunction, scoreFunction;

  float dropout = 0;
  int64_t wholeHeads = 0, wholeLength = 0;
  /// 0 without spans. With 5 they have gaps, unless there is dropout.
  int64_t spanWords = 0;
  /// The tokens that exist, or 0 for no extent. Only for kernels on tensor cores.
  int64_t extent = 0;

  int64_t keys() const { return cache > 0 ? cache : queries; }
  int64_t length() const { return wholeLength > 0 ? wholeLength : keys(); }
  bool hasGaps() const { return spanWords > 2 && dropout == 0; }
};

struct AttentionChoice {
  bool isTiled = false;
  /// Draws any tilings that fit, in the place of the best.
  std::optional<unsigned> seed;
  /// The backward pass cuts each KV head's heads into so many parts, if not 0.
  int64_t parts = 0;
};

struct AddedAttention {
  /// In floats; a pass takes a workspace after its operands unless this is 0.
  int64_t forwardWorkspace = 0, backwardWorkspace = 0;
  /// For people.
  std::string tilings;
};

/// `attention`, and `backward` unless there is a KV cache.
AddedAttention addAttentionKernels(Kernels &kernels, const AttentionSetup &setup,
                                   const AttentionChoice &choice = {});

} // namespace lfc::test
