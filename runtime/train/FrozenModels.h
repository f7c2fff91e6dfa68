#pragma once

#include "runtime/train/StartingModel.h"

namespace lfc::runtime {

/// Loads the models that lie in the arena beside the trained one: a teacher, and the reference of a
/// KL term. It follows the loading of any base. Returns the fixed settings that say which they are.
/// All ranks call it together, and share its InputError. With no `target`, it only checks.
/// A resume gives the settings that it has `saved`.
Settings loadFrozenModels(const RunContext &context, Stepper *target, const Settings &saved = {});

/// For one rank alone: throws InputError unless `distill.teacher` is a model of the artifact's
/// config, whose tokens are the student's.
void checkTeacher(const schema::Model &teacher, const RunOptions &options);

} // namespace lfc::runtime
