#pragma once

#include <nlohmann/json_fwd.hpp>

#include <optional>
#include <string>
#include <vector>

namespace lfc::driver {

struct ServingOptions {
  std::string model;
  std::vector<std::string> settings; ///< KEY=VALUE
  std::optional<std::string> base, chatTemplate;
  std::string templateArguments = "{}"; ///< YAML
  int64_t batch = 1;
  std::optional<int64_t> length;
  int64_t longest = 4096; ///< where the length is the model's own
  /// The patches of images that a sequence has room for.
  std::optional<int64_t> patches;
  bool rewinds = false; ///< as `Objective` has it
  bool takesRewardModels = false;
};

/// Writes a program that generates, for this machine or another.
void compileServer(const ServingOptions &options, const std::string &output);

/// Compiles a reward model, unless it is in the cache. Returns the command of its `server`, and the
/// folder of the `model`.
nlohmann::json prepareRewardModel(const ServingOptions &options);

/// Compiles a program that generates, unless it is in the cache. Returns the part of a request to
/// the Python package that says how to start it, and where its tokenizer and template are. The
/// `request` so far says which images there will be.
nlohmann::json prepareServer(ServingOptions options, nlohmann::json request);

} // namespace lfc::driver
