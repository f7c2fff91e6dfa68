// Which tokenizer and chat template a run has, and which of its tokens train beside an adapter.

#pragma once

#include "runtime/support/Cache.h"
#include "tools/lfc/Model.h"
#include "tools/lib/compiler/Compiler.h"

namespace lfc::driver {

/// A folder with the model's config.json and these files, for the Python package to read: the
/// model's own if it has just these, or else one in the cache.
fs::path tokenizerFolder(const fs::path &model, runtime::CompanionFiles files);

/// Likewise, for a run. One that goes on from an adapter takes that adapter's files, and later
/// those of the checkpoint that it has `continued`, which it trained with.
fs::path tokenizerOfRun(const recipe::Recipe &recipe, const fs::path &model,
                        const std::optional<fs::path> &continued = {});

/// Those that a folder's files name, and the one with which its chat template ends a reply.
std::vector<int64_t> findStopIds(const fs::path &folder);

/// A run that goes on from another's weights keeps the template that those were tuned with. An
/// adapter's comes with `tokenizerOfRun`.
void inheritTemplate(recipe::Settings &settings, const Model &model);

/// Turns `tokens.train` into ids, which is all that the compiler takes. `auto` keeps those of the
/// adapter that the run goes on from, or else finds the stop tokens that the base never learnt, if
/// its weights are there. Returns whether that changes the program.
bool chooseTrainedTokens(CompileOptions &options, recipe::Settings &settings, const Model &model);

inline void addFiles(CacheKey &key, const runtime::CompanionFiles &files) {
  for (const auto &[name, contents] : files) {
    key.add(name);
    key.add(contents);
  }
}

} // namespace lfc::driver
