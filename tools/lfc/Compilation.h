// From a model's folder and the compiler's options to an artifact.

#pragma once

#include "runtime/support/Cache.h"
#include "tools/lib/compiler/ChooseOptions.h"

namespace lfc::driver {

/// Throws InputError for a run or a checkpoint that was trained through a `graph`.
void checkNeedsNoGraph(const std::filesystem::path &trained);

/// Also checks that of the weights that the recipe starts from, unless it has a `graph`.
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
