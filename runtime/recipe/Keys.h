#pragma once

#include "runtime/recipe/Recipe.h"
#include "runtime/recipe/Value.h"

#include <functional>
#include <span>
#include <string>
#include <string_view>

namespace lfc::recipe {

struct Key {
  std::string_view name; ///< its dotted path
  Phase phase;
  /// As YAML; empty where there is none.
  std::string_view defaultValue;
  /// In Markdown, with links from docs/recipe.md.
  std::string_view meaning;
  /// Checks the value and stores it. The keys above it in the table have been read.
  std::function<void(Value &, Recipe &)> read;
};

/// Every recipe key. The members of a section stand together.
std::span<const Key> allKeys();

const Key *findKey(std::string_view name);

/// Whether there are keys whose names start with `name` and a dot.
bool isSection(std::string_view name);

/// These keys and sections, or all, as a Markdown table; or for `trl` or `megatron`, that
/// trainer's. Throws InputError for an unknown one.
std::string describeKeys(std::span<const std::string> names);

/// What another trainer's setting is in lfc, or else the key or section that was most likely meant.
std::string explainUnknownKey(std::string_view name);

} // namespace lfc::recipe
