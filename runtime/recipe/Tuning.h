// The keys of fine-tuning. Each is read after `task`, and refused where that gives it no effect.

#pragma once

#include "runtime/recipe/Recipe.h"

namespace lfc::recipe {

void readTask(Value &value, Recipe &recipe);
void readPack(Value &value, Recipe &recipe);
void readLora(Value &value, Recipe &recipe);
void readLoraInit(Value &value, Recipe &recipe);
void readAddedTokens(Value &value, Recipe &recipe);
void readTrainedTokens(Value &value, Recipe &recipe);
void readDpoMargin(Value &value, Recipe &recipe);
void readLabelSmoothing(Value &value, Recipe &recipe);
void readDpoReference(Value &value, Recipe &recipe);
/// Refuses a key of `dpo` that is set for another task.
void checkDpoKey(const Value &value, const Recipe &recipe, bool isDefault);

/// What `optimizer.lr: auto` comes to.
double defaultLearningRateFor(const Recipe &recipe);

} // namespace lfc::recipe
