// What the PyTorch front end makes of a model and of a loss. It runs in Python.

#pragma once

#include "runtime/recipe/Recipe.h"
#include "tools/lib/compiler/Compiler.h"

namespace lfc::driver {

/// Of the model that `config` describes, or empty if a native family builds it.
std::string traceModel(const std::string &config, const recipe::Recipe &recipe,
                       const std::filesystem::path &folder);

/// For options that have their config.
void addTraces(CompileOptions &options, const recipe::Recipe &recipe,
               const std::filesystem::path &modelFolder);

/// Refuses weights that were trained through their model's own Python, unless that may run.
void checkCodeMayRun(const std::filesystem::path &trained, const recipe::Recipe &recipe);

} // namespace lfc::driver
