// Readers for the `optimizer` keys that are more than one value.

#pragma once

#include "runtime/recipe/Recipe.h"

namespace lfc::recipe {

void readGroups(Value &value, Recipe &recipe);

/// For one of Muon's keys that has just been read: refuses it if it would have no effect, or does
/// not go with those before it.
void checkMuonKey(const Value &value, const Recipe &recipe);

} // namespace lfc::recipe
