// From a data set's files to token files, by way of the Python package and the cache.

#pragma once

#include "tools/lfc/Data.h"

namespace lfc::driver {

/// The set's prefix, or `random`. What needs preparing goes into the cache, unless it is there.
/// `continued` is the checkpoint whose data the run goes on with.
std::string prepareSet(const DataSet &set, const recipe::Recipe &recipe,
                       const std::filesystem::path &modelFolder,
                       const std::optional<std::filesystem::path> &continued = {});

/// Joins sets of token files into one at `output`.
void mergeSets(const std::vector<std::string> &prefixes, const std::string &output,
               const recipe::Recipe &recipe);

/// The first `count` samples as text, with the tokens that count marked.
std::string showSamples(const std::string &prefix, int64_t count, const recipe::Recipe &recipe,
                        const std::filesystem::path &modelFolder);

} // namespace lfc::driver
