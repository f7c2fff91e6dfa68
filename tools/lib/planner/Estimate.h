// Guesses which commands a layout would have, and has the cost model price them. Estimates only
// choose what is worth compiling: no user sees them.

#pragma once

#include "tools/lib/planner/Layouts.h"

namespace lfc::plan {

struct Estimate {
  double seconds = 0;
  /// On the fullest rank. The first is close, and the second rough.
  double stateBytes = 0, activationBytes = 0;
};

Estimate estimate(const Layout &layout, const Problem &problem);

} // namespace lfc::plan
