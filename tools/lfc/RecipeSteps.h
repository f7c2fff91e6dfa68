// What the commands that take a recipe are made of, besides compiling.

#pragma once

#include "tools/lfc/Compilation.h"
#include "tools/lfc/Data.h"

namespace lfc::driver {

/// The set's prefix, or `random`. What needs preparing goes into the cache, unless it is there.
/// `continued` is the checkpoint whose data the run goes on with.
std::string prepareSet(const DataSet &set, const recipe::Recipe &recipe,
                       const fs::path &modelFolder, const std::optional<fs::path> &continued = {});

/// Joins sets of token files into one at `output`.
void mergeSets(const std::vector<std::string> &prefixes, const std::string &output,
               const recipe::Recipe &recipe);

/// The first `count` samples as text, with the tokens that count marked.
std::string showSamples(const std::string &prefix, int64_t count, const recipe::Recipe &recipe,
                        const fs::path &modelFolder);

/// The best `count` layouts, as a table or as JSON. `hadLayout` says that the recipe's own
/// `parallel` must be undone first. Here and in `chooseLayout`, the settings must leave the layout
/// open, and InputError says that nothing fits.
std::string describePlans(const recipe::Settings &settings, const fs::path &model, bool hadLayout,
                          size_t count, bool json);

/// Lays the best layout over the settings, and says which it is. The cache keeps the choice.
void chooseLayout(recipe::Settings &settings, const fs::path &model, RunsOn runsOn);

/// Makes a movable folder with all that lfc-run needs. `settings` names a local model and token
/// files. The folder appears whole or not at all.
void stage(const fs::path &folder, const fs::path &artifact, recipe::Settings settings);

} // namespace lfc::driver
