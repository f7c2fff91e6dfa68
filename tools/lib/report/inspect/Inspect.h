// What an artifact holds and what it will cost, for people and for programs.

#pragma once

#include "tools/lib/report/inspect/Facts.h"
#include "tools/lib/report/pages/Html.h"

namespace lfc::inspect {

std::string describeAsTable(const Facts &facts);
std::string describeAsJson(const Facts &facts);
std::string describeAsPage(const Facts &facts);

// The pictures of that page.

/// A lane for each pipeline rank: the whole step, and enlarged where its boxes are too small.
pages::Html drawTimeline(const Facts &facts);

/// A pipeline rank's memory through the step, and its temporaries through its fullest task.
pages::Html drawMemoryCurves(const Facts &facts, size_t rank);

/// The unit that a time of this size is drawn in, and its seconds.
inline std::pair<const char *, double> timeUnitFor(double seconds) {
  return seconds < 1 ? std::pair("ms", 1e-3) : std::pair("s", 1.0);
}

} // namespace lfc::inspect
