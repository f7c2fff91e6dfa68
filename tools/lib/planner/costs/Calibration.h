#pragma once

#include "runtime/profile/Describe.h"
#include "tools/lib/planner/costs/Cluster.h"

namespace lfc::costs {

/// The rates that a profile shows. It has no key for what its step does not do.
ClusterFile calibrate(const runtime::Profile &profile);

} // namespace lfc::costs
