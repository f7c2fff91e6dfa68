#pragma once

#include "runtime/artifact/Artifact_generated.h"

#include <bit>
#include <vector>

namespace lfc::runtime::gpu {

/// The largest power of two, up to 256, that divides the view's address.
inline uint32_t alignmentOf(const schema::View &view) {
  return 1U << std::countr_zero(view.offset() | 256);
}

/// All that a library's plan depends on. Commands with equal keys, such as those of successive
/// layers, share one.
using PlanKey = std::vector<uint64_t>;

inline PlanKey planKey(std::initializer_list<const schema::View *> views,
                       std::initializer_list<uint64_t> settings) {
  PlanKey key = settings;
  for (const schema::View *view : views) {
    key.push_back(view ? alignmentOf(*view) : 0);
    if (!view)
      continue;
    key.push_back(static_cast<uint64_t>(view->type()));
    key.insert(key.end(), view->shape()->begin(), view->shape()->end());
    key.insert(key.end(), view->strides()->begin(), view->strides()->end());
  }
  return key;
}

} // namespace lfc::runtime::gpu
