// The recipe's `data` keys that are read at run time.

#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace lfc::runtime {

enum class TooLong { Error, Drop, Cut };

struct WeightedPath {
  std::string path; ///< a .bin/.idx prefix, or `random`
  double weight = 1;
};

struct DataOptions {
  std::vector<WeightedPath> paths; ///< `data.path`: one entry, or a blend
  bool blendsBySize = false;       ///< for a plain list: each set weighs its count of sequences
  bool shuffle = true;
  /// `data.validation` is one of these two, or neither.
  std::optional<std::string> validationPath;
  std::optional<double> validationShare;
  TooLong tooLong = TooLong::Error;
  /// `data.template`, which checkpoints take in the place of the model's own.
  std::optional<std::filesystem::path> chatTemplate;
};

} // namespace lfc::runtime
