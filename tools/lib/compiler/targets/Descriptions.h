// GPU targets, from the files of codegen/targets and from users' own.

#pragma once

#include "codegen/targets/Target.h"

#include <string_view>

namespace lfc::targets {

/// Each chip and card that lfc ships, vendor by vendor. A chip stands for its first card.
const std::vector<codegen::Target> &shippedGpus();

/// Whether the name has the form `FILE.yaml` or `FILE.yaml:CHIP_OR_CARD`, and if so its file.
std::optional<std::string> fileOf(std::string_view name);

/// By a shipped name, or by a file. Throws InputError for a file that is missing or malformed.
std::optional<codegen::Target> findGpu(const std::string &name);

} // namespace lfc::targets
