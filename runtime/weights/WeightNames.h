// transformers saves a model's tensors under their published names, but may hold them under
// others. Adapters, and folders that were saved from memory, have those.

#pragma once

#include "runtime/weights/Safetensors.h"

#include <array>
#include <optional>

namespace lfc::runtime {

constexpr std::array embeddingNames = {"model.embed_tokens.weight",
                                       "model.tok_embeddings.weight",
                                       "transformer.wte.weight",
                                       "transformer.word_embeddings.weight",
                                       "transformer.embedding.word_embeddings.weight",
                                       "backbone.embeddings.weight"};
constexpr std::array headNames = {"lm_head.weight", "output.weight",
                                  "transformer.output_layer.weight"};

/// The names that a folder may have for this tensor of a loaded model, the likeliest first.
std::vector<std::string> spellingsOf(const std::string &loaded);

/// The key of a map by name under which it has that tensor.
template <typename Tensors>
std::optional<std::string> findName(const Tensors &tensors, const std::string &loaded) {
  for (const std::string &name : spellingsOf(loaded))
    if (tensors.contains(name))
      return name;
  return std::nullopt;
}

template <typename Tensors>
std::optional<std::string> findAnyName(const Tensors &tensors,
                                       std::span<const char *const> candidates) {
  for (const char *candidate : candidates)
    if (auto name = findName(tensors, candidate))
      return name;
  return std::nullopt;
}

/// How one family publishes a layer's experts: a matrix at a time. transformers 5 holds them as
/// `experts.gate_up_proj`, [experts, 2 x width, hidden], and `experts.down_proj`.
class ExpertNames {
public:
  enum Matrix : uint8_t { Gate, Up, Down };

  /// For the family of the folder's config.json.
  explicit ExpertNames(const std::filesystem::path &folder);

  /// Whether its fused tensors are known to lie as above.
  bool isKnown() const;
  /// Of any tensor that is not fused.
  std::string published(std::string loaded) const;
  /// `module` is the loaded name that ends in `.experts`.
  std::string matrix(const std::string &module, int64_t expert, Matrix which) const;

private:
  bool isLikeMixtral() const { return family == "mixtral" || family == "phimoe"; }

  std::string family;
};

/// A folder's tensors as models name them: each FP8 matrix has its scales, and fused experts are
/// views of one matrix each. Throws InputError.
StoredTensors listWeights(const std::filesystem::path &folder, const std::string &stem = "model");

/// Throws InputError unless `TensorReader` reads it.
void checkWeightType(const std::string &name, const StoredTensor &tensor);

} // namespace lfc::runtime
