// What the keys of a config.json mean outside the graph. This header needs no MLIR.

#pragma once

#include "runtime/artifact/Artifact_generated.h"
#include "tools/lib/compiler/Compiler.h"

#include <nlohmann/json_fwd.hpp>

namespace lfc {

/// A config as its weights were trained. It has the JSON object `overrides` laid over it already.
std::string correctedConfig(std::string_view given, std::string_view overrides);

/// That of a one-label sequence classifier with the same body.
std::string configForReward(std::string_view config);

/// The beginnings of the names of the modules of its vision tower, if lfc builds one.
std::vector<std::string_view> towerOf(const nlohmann::json &config);
inline bool takesImages(const nlohmann::json &config) { return !towerOf(config).empty(); }

/// Stores the config, and all that the runtime would otherwise have to read in it.
void describeConfig(schema::ModelT &model, const CompileOptions &options);
/// For a frozen second model. `given` is empty if `correctedConfig` has changed nothing.
void describeConfig(schema::ModelT &model, const std::string &given, const std::string &corrected);

/// Each key of a config.json that its family reads, with the value or the default that it takes.
/// So nothing but the family knows a default. Throws InputError, naming `source`, for a config that
/// lfc cannot train.
nlohmann::json completeConfig(nlohmann::json config, const std::string &source);

/// How many tokens the model has. It throws likewise.
int64_t vocabularyOf(const CompileOptions &options);

} // namespace lfc
