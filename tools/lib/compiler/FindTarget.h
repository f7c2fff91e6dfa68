#pragma once

#include "codegen/targets/Target.h"

namespace lfc {

/// Looks up a recipe's `target`, other than `auto`. Throws InputError, which lists those there are.
codegen::Target findTarget(const std::string &name);

/// Each instruction set that lfc writes code for.
std::vector<codegen::Target> cpuTargets();

} // namespace lfc
