#pragma once

#include "tools/lib/export/StoredModel.h"

namespace lfc::driver {

/// What `export`, `generate` and `eval` take: a run, a checkpoint, a PEFT folder, any Hugging Face
/// folder or a hub name. It is downloaded if need be.
struct TrainedModel : exporter::StoredModel {
  /// `base` takes the place of the one that an adapter names.
  TrainedModel(const std::string &name, const std::optional<std::string> &base,
               bool needsWeights = true);
};

} // namespace lfc::driver
