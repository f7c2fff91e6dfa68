// From a model's folder and the compiler's options to an artifact.

#pragma once

#include "runtime/support/Cache.h"
#include "tools/lib/compiler/ChooseOptions.h"

namespace lfc::driver {

/// With any traces. Unless the recipe has a `graph`, this refuses to start from weights that were
/// trained through one.
void addConfig(CompileOptions &options, const recipe::Recipe &recipe, const fs::path &modelFolder);

/// Compiles to `file`, and says what came of it on standard error.
void compileTo(const fs::path &file, const CompileOptions &options, RunsOn runsOn,
               const Instrumentation &instrumentation = {});

/// All that an artifact depends on, this compiler included.
void addOptions(CacheKey &key, const CompileOptions &options, const std::string &modelOverrides);

/// The artifact's file in the cache, compiled if it is not there. Runs share it, so
/// `options.recipe` must hold no run-time key.
fs::path compileThroughCache(const CompileOptions &options, const std::string &modelOverrides,
                             RunsOn runsOn);

} // namespace lfc::driver
