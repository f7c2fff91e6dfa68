#pragma once

#include "runtime/weights/AdapterFolder.h"
#include "runtime/weights/Companions.h"

#include <functional>
#include <optional>

namespace lfc::exporter {

/// A Hugging Face folder, perhaps under a PEFT adapter.
struct StoredModel {
  /// That of the whole model, or of an adapter's base.
  std::filesystem::path folder;
  std::optional<std::filesystem::path> adapterFolder;
  runtime::AdapterConfig adapter;
  /// For a config, the trace of a model that is not native, or else nothing. It may throw
  /// InputError.
  std::function<std::string(const std::string &config)> trace;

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

// These write Hugging Face folders, a tensor at a time. `type` is bf16, f16, f32, or `auto` for the
// least that loses nothing. Both return the type that they have written, and throw InputError.

/// With any adapter merged into its base.
std::string writeWholeModel(const StoredModel &model, const std::string &type,
                            const std::filesystem::path &to);

/// The adapter in the folder `adapter` alone, which then names `base` as its model.
std::string writeAdapter(const std::filesystem::path &adapter, const std::string &base,
                         const std::string &type, const std::filesystem::path &to);

/// Those of `ids` that the folder's model cannot tell from another token. Tokens that were never a
/// target all got the same gradients, so their rows of the head lie together, and no change to the
/// layers makes one of them likelier than the rest. Throws InputError.
std::vector<int64_t> findUnlearntTokens(const std::filesystem::path &folder,
                                        const std::vector<int64_t> &ids);

} // namespace lfc::exporter
