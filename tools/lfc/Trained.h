#pragma once

#include "runtime/weights/AdapterFolder.h"

#include <optional>

namespace lfc::driver {

/// What `export`, `generate` and `eval` take: a run, a checkpoint, a PEFT folder, any Hugging Face
/// folder or a hub name. It is downloaded if need be.
struct TrainedModel {
  /// `base` takes the place of the one that an adapter names.
  TrainedModel(const std::string &name, const std::optional<std::string> &base,
               bool needsWeights = true);

  /// That of the whole model, or of an adapter's base.
  std::filesystem::path folder;
  std::optional<std::filesystem::path> adapterFolder;
  runtime::AdapterConfig adapter;

  /// Whether it scores text, and predicts none.
  bool isClassifier() const { return adapter.isClassifier || runtime::isClassifierFolder(folder); }
};

} // namespace lfc::driver
