#pragma once

#include "runtime/recipe/Recipe.h"
#include "tools/lib/compiler/Compiler.h"

namespace lfc {

enum class RunsOn { ThisMachine, AnyMachine };

/// The machine's memory, or the least limit of this process's control groups and their parents.
uint64_t hostMemory();

/// Settles `target` and `memory_limit`, and leaves the config and the stored recipe empty.
/// Throws InputError for an unknown target, or for a GPU that is needed here and is missing.
CompileOptions chooseOptions(const recipe::Recipe &recipe, RunsOn runsOn);

} // namespace lfc
