// lfc's commands, after their arguments have been parsed. They throw InputError and RunError.

#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace lfc::driver {

struct RecipeArguments {
  std::string file;
  std::vector<std::string> settings; ///< KEY=VALUE
  /// Flags that stand for the keys of their names.
  std::optional<int64_t> devices;
  std::optional<std::string> cluster;
};

/// Returns only where it stages: otherwise this process becomes lfc-run.
void train(const RecipeArguments &arguments, const std::optional<std::string> &stageFolder,
           bool profile);

struct CompileArguments {
  std::optional<std::string> output, emit;
  std::vector<std::string> mlirFlags, passPlugins, dialectPlugins;
  std::vector<std::string> passesAfter; ///< STAGE=PASSES
};

/// Writes the artifact, or the IR after the stage `emit`, which goes to standard output by default.
void compile(const RecipeArguments &arguments, const CompileArguments &own);

/// Prints each data set's prefix, or `show` of its samples. `output` is the prefix for the one set
/// of `data.path`.
void prepare(const RecipeArguments &arguments, const std::optional<std::string> &output,
             int64_t show);

void plan(const RecipeArguments &arguments, size_t count, bool json);

/// Prints a table or JSON, or writes the `page`.
void inspect(std::filesystem::path artifact, const std::optional<std::string> &cluster, bool json,
             const std::optional<std::string> &page);

void report(const std::vector<std::string> &runs, const std::string &page);

} // namespace lfc::driver
