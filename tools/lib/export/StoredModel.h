#pragma once

#include "runtime/weights/AdapterFolder.h"
#include "runtime/weights/Companions.h"

#include <optional>

namespace lfc::exporter {

/// A Hugging Face folder, perhaps under a PEFT adapter.
struct StoredModel {
  /// That of the whole model, or of an adapter's base.
  std::filesystem::path folder;
  std::optional<std::filesystem::path> adapterFolder;
  runtime::AdapterConfig adapter;

  /// As it was trained: with the adapter's overrides, and corrected.
  std::string config() const;
  /// The tokenizer, stop tokens and templates that it is served with.
  runtime::CompanionFiles companions() const {
    return runtime::readCompanionFiles(folder, adapterFolder.value_or(""));
  }

  /// Whether it scores text, and predicts none.
  bool isClassifier() const { return adapter.isClassifier || hasClassifierBase(); }
  /// Whether the adapter's `score` takes the place of the base's head.
  bool gainsScores() const { return adapter.isClassifier && !hasClassifierBase(); }

private:
  bool hasClassifierBase() const;
};

} // namespace lfc::exporter
