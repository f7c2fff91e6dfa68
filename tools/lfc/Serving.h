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
  /// The patches of images that a sequence has room for.
  std::optional<int64_t> patches;
};

/// Writes a program that generates, for this machine or another.
void compileServer(const ServingOptions &options, const std::string &output);

/// Compiles a program that generates, unless it is in the cache. Returns the part of a request to
/// the Python package that says how to start it, and where its tokenizer and template are. The
/// `request` so far says which images there will be.
nlohmann::json prepareServer(ServingOptions options, nlohmann::json request);

} // namespace lfc::driver
