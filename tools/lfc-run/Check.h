#pragma once

#include <string>
#include <vector>

namespace lfc {

/// `lfc-run --check DIR [-o REPORT] [--only NAMES]`. Returns the exit status.
int checkCommand(std::vector<std::string> arguments);

} // namespace lfc
