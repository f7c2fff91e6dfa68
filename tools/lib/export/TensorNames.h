// How a folder names a model's tensors. Any Hugging Face folder can be exported, so the compiler is
// asked only where the files do not say.

#pragma once

#include "runtime/weights/ExpertStacks.h"
#include "tools/lib/export/StoredModel.h"

#include <array>
#include <span>

namespace lfc::exporter {

/// transformers' usual names, in families that lfc does not compile too.
constexpr std::array embeddingNames = {"model.embed_tokens.weight",
                                       "model.tok_embeddings.weight",
                                       "transformer.wte.weight",
                                       "transformer.word_embeddings.weight",
                                       "transformer.embedding.word_embeddings.weight",
                                       "backbone.embeddings.weight",
                                       "embed.weight"};
constexpr std::array headNames = {"lm_head.weight", "output.weight", "head.weight",
                                  "transformer.output_layer.weight"};

/// The key under which a map has this tensor. Published files may leave a name's first part off.
template <typename Tensors>
std::optional<std::string> findName(const Tensors &tensors, const std::string &full) {
  for (const std::string &name : {full, full.substr(full.find('.') + 1)})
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

/// What an artifact for the model says of its tensors. It is compiled at the first question.
class CompiledNames {
public:
  explicit CompiledNames(const StoredModel &stored) : stored(stored) {}

  /// Null if lfc does not compile this model.
  const schema::Model *model();
  std::vector<std::shared_ptr<const runtime::ExpertStack>> stacks();
  /// The base's matrices that the run kept in NF4, so that the export and the run cannot disagree.
  /// Throws InputError.
  std::vector<std::string> quantized();

private:
  const StoredModel &stored;
  std::string artifact, refusal;
};

} // namespace lfc::exporter
