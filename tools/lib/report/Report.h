#pragma once

#include <string>
#include <vector>

namespace lfc::report {

/// A page with a table of the runs, and a chart for each metric that any of them has. Throws
/// InputError.
std::string describeRuns(const std::vector<std::string> &folders);

} // namespace lfc::report
