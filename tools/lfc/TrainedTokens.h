#pragma once

#include "tools/lfc/Model.h"

namespace lfc::driver {

/// Turns `tokens.train` into ids, which is all that the compiler takes. `auto` keeps those of the
/// adapter that the run goes on from, or else finds the stop tokens that the base never learnt, if
/// its weights are there. Returns whether that changes the program.
bool chooseTrainedTokens(recipe::Settings &settings, const Model &model);

} // namespace lfc::driver
