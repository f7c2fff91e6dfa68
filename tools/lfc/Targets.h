// What `lfc targets` prints.

#pragma once

#include <string>

namespace lfc::driver {

/// Every shipped target, and what this machine has.
std::string listTargets();

/// A GPU target's whole description, as a file that `target` accepts.
std::string showTarget(const std::string &name);

} // namespace lfc::driver
