#pragma once

#include "runtime/recipe/Recipe.h"
#include "tools/lib/export/StoredModel.h"

namespace lfc::driver {

/// The recipe's `model`: a local folder, a run's newest checkpoint, or a hub repository whose files
/// are downloaded as they are asked for, all from one commit.
class Model {
public:
  /// Afterwards the folder has config.json. Throws InputError if there is no such model.
  explicit Model(const recipe::Recipe &recipe) : Model("model", recipe.run.model, recipe.hubName) {}
  /// Its `distill.teacher`.
  static Model teacherOf(const recipe::Recipe &recipe) {
    return {"distill.teacher", recipe.run.teacher, recipe.teacherHubName};
  }

  /// Downloads the tokenizer's files, where there are any, and the weights if they are wanted.
  void fetch(bool weights) const;
  const std::filesystem::path &folder() const { return localFolder; }

private:
  Model(const char *key, const std::filesystem::path &folder, std::optional<std::string> name);

  std::optional<std::string> hubName;
  std::filesystem::path localFolder;
};

/// What `export`, `generate` and `eval` take: a run, a checkpoint, a PEFT folder, any Hugging Face
/// folder or a hub name. It is downloaded if need be.
struct TrainedModel : exporter::StoredModel {
  /// `base` takes the place of the one that an adapter names.
  TrainedModel(const std::string &name, const std::optional<std::string> &base,
               bool needsWeights = true);
};

/// The folder of a run's newest checkpoint, of any other model, or of a hub name's download.
std::filesystem::path fetchModel(const std::string &name, bool needsWeights);

/// In a Megatron checkpoint that lfc wrote, the folder with the model's config and tokenizer.
inline constexpr const char *folderOfConfig = "huggingface";

/// The folder in the cache that has an adapter merged into its base, with nothing rounded.
std::filesystem::path mergeIntoCache(const TrainedModel &model);

} // namespace lfc::driver
