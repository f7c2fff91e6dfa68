#pragma once

#include <nlohmann/json_fwd.hpp>

#include <string>

namespace lfc {

/// Each key of a config.json that its family reads, with the value or the default that it takes.
/// So nothing but the family knows a default. Throws InputError, naming `source`, for a config that
/// lfc cannot train.
nlohmann::json completeConfig(nlohmann::json config, const std::string &source);

} // namespace lfc
