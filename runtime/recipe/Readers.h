// Readers of the keys that take more than a line of the table in Keys.cpp.

#pragma once

#include "runtime/recipe/Recipe.h"

namespace lfc::recipe {

inline constexpr int64_t maxRanks = 1 << 20;

void readModel(Value &value, Recipe &recipe);
void readTarget(Value &value, Recipe &recipe);
void readFp8Scaling(Value &value, Recipe &recipe);
void readOffload(Value &value, Recipe &recipe);
void readDegree(Value &value, Recipe &recipe, int64_t Parallelism::*degree);
void readLayers(Value &value, Recipe &recipe);
void readDevices(Value &value, Recipe &recipe);
void readGlobalBatchSize(Value &value, Recipe &recipe);
runtime::PhaseOptions *phaseOf(Recipe &recipe);
void readDataPath(Value &value, Recipe &recipe);
void readValidation(Value &value, Recipe &recipe);
void readBetas(Value &value, Recipe &recipe);
void readTimeout(Value &value, Recipe &recipe);
void readCheckpointEvery(Value &value, Recipe &recipe);

} // namespace lfc::recipe
