#pragma once

#include "runtime/recipe/Recipe.h"

#include <filesystem>
#include <optional>
#include <string>

namespace lfc::driver {

/// The recipe's `model`: a local folder, a run's newest checkpoint, or a hub repository whose files
/// are downloaded as they are asked for, all from one commit.
class Model {
public:
  /// Afterwards the folder has config.json. Throws InputError if there is no such model.
  explicit Model(const recipe::Recipe &recipe);

  /// Downloads the tokenizer's files, where there are any, and the weights if they are wanted.
  void fetch(bool weights) const;
  const std::filesystem::path &folder() const { return localFolder; }

private:
  std::optional<std::string> hubName;
  std::filesystem::path localFolder;
};

} // namespace lfc::driver
