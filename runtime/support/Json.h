// JSON as Python writes it, which is how config.json and its like are published.

#pragma once

#include <nlohmann/json_fwd.hpp>

#include <filesystem>
#include <string>
#include <string_view>

namespace lfc {
using nlohmann::json;

/// Also accepts a byte order mark, and `Infinity`, `-Infinity` and `NaN`, which become non-finite
/// numbers. Throws InputError, with `name` standing for the file.
json parseJson(std::string_view text, const std::string &name);

/// Reads a file that must hold a JSON object. Throws InputError.
json readJsonObject(const std::filesystem::path &path);

/// Strict JSON that loses nothing: a non-finite number becomes `{"__float__": "Infinity"}`, as in
/// transformers. `parseJson` turns that back into the number.
std::string dumpJson(const json &value, int indent = -1);

/// As `dumpJson` writes it: the folder's config.json with each
/// top-level key of the JSON object `overrides` replaced. Throws InputError.
std::string readModelConfig(const std::filesystem::path &folder, std::string_view overrides);

/// JSON for lfc's Python package. It keeps the bytes of a path that is not UTF-8.
std::string requestText(const json &request);

} // namespace lfc
