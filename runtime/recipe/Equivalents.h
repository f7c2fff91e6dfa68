// What the settings of other trainers are in a recipe.

#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lfc::recipe {

/// "NAME is TRAINER's setting. In lfc: ...", if the name's last part is another trainer's.
std::optional<std::string> explainEquivalent(std::string_view name);

/// A Markdown table of all such settings, if `trainer` is `trl` or `megatron`.
std::optional<std::string> describeEquivalents(std::string_view trainer);

} // namespace lfc::recipe
