#pragma once

#include "tools/lib/report/History.h"

namespace lfc::report {

/// A page with a table of the runs, and a chart for each metric that any of them has.
std::string describeAsPage(const std::vector<History> &runs);

} // namespace lfc::report
