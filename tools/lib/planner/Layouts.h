#pragma once

#include "tools/lib/planner/Problem.h"

namespace lfc::plan {

/// Each layout of the devices that suits the model, the batch and the pinned keys, unless another
/// is sure to be better: ZeRO 0 and GPipe never are. None has chosen what to recompute.
std::vector<Layout> layoutsFor(const Problem &problem);

/// Where there is none, why the plainest does not work.
std::string obstacleTo(const Problem &problem);

/// The ways for a layout to trade time for memory, the fastest first.
std::vector<Layout> economiesOf(const Layout &layout, const Problem &problem);

/// The `KEY=VALUE` settings that lead to it from the default `parallel`.
std::vector<std::string> overridesFor(const Layout &layout);

} // namespace lfc::plan
