#pragma once

#include "runtime/artifact/Objectives.h"
#include "runtime/recipe/Recipe.h"

#include <functional>

namespace lfc::driver {

/// One path of `data.path` or `data.validation`.
struct DataSet {
  std::string key;
  std::string path;
  /// All the files that the path names, in order; none for token files and for `random`.
  std::vector<std::filesystem::path> files;
  /// For a glob of token files: their prefixes, in order.
  std::vector<std::string> shards;
};

/// The sets of `data.path`, then that of `data.validation` if it has one. Reads no file's content.
/// Throws InputError for a path that is missing, or of a kind that lfc cannot read.
std::vector<DataSet> findDataSets(const runtime::DataOptions &data);

/// Throws InputError for an archive or a token file, which would be taken for text.
void checkIsReadable(const std::string &key, const std::filesystem::path &file);

/// A folder or glob may take in the run's output or the cache, whose files are no data.
DataSet withoutOutputs(DataSet set, const std::filesystem::path &output);

/// Puts what `prefixOf` makes of each set in place of its path.
void replaceDataPaths(recipe::Settings &settings, const std::vector<DataSet> &sets,
                      const std::function<std::string(const DataSet &)> &prefixOf);

/// The train split of a folder, or for `data.validation` its validation split or else its test
/// split. Says what it leaves out. A file and a glob's matches are taken as they are. Throws
/// InputError where the folder has no such split, or several, and where `mustBeHeldOut` if it
/// would give the train split.
std::vector<std::filesystem::path> chooseSplit(const DataSet &set, bool mustBeHeldOut);

/// The task whose kind of data the recipe reads.
inline schema::Objective objectiveOf(const recipe::Recipe &recipe) {
  return static_cast<schema::Objective>(recipe.objective.dataTask());
}

} // namespace lfc::driver
