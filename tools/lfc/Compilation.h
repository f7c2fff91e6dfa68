// From a recipe to the compiler's options, and from those to an artifact.

#pragma once

#include "runtime/recipe/Recipe.h"
#include "runtime/support/Cache.h"
#include "tools/lib/compiler/Compiler.h"

#include <filesystem>
#include <string>

namespace lfc::driver {

enum class RunsOn { ThisMachine, AnyMachine };

/// The machine's memory, or the least limit of this process's control groups and their parents.
uint64_t hostMemory();

/// Settles `target` and `memory_limit`, and leaves the config and the stored recipe empty.
/// Throws InputError for an unknown target, or for a GPU that is needed here and is missing.
CompileOptions chooseOptions(const recipe::Recipe &recipe, RunsOn runsOn);

/// Unless the recipe has a `graph`, this refuses to start from weights that were trained through
/// one.
void addConfig(CompileOptions &options, const recipe::Recipe &recipe,
               const std::filesystem::path &modelFolder);

/// Compiles to `file`, and says what came of it on standard error.
void compileTo(const std::filesystem::path &file, const CompileOptions &options, RunsOn runsOn,
               const Instrumentation &instrumentation = {});

/// All that an artifact depends on, this compiler included.
void addOptions(CacheKey &key, const CompileOptions &options, const std::string &modelOverrides);

/// The artifact's file in the cache, compiled if it is not there. Runs share it, so
/// `options.recipe` must hold no run-time key.
std::filesystem::path compileThroughCache(const CompileOptions &options,
                                          const std::string &modelOverrides, RunsOn runsOn);

} // namespace lfc::driver
