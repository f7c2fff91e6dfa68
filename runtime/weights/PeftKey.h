#pragma once

#include "runtime/support/Error.h"
#include "runtime/support/Json.h"

#include <nlohmann/json.hpp>

namespace lfc::runtime {

/// Reads a key of the adapter_config.json in `file`, unless it is null. Throws InputError.
template <typename Value>
void readPeftKey(const std::string &file, nlohmann::json &config, const char *key,
                 Value &value) try {
  if (!config[key].is_null())
    config[key].get_to(value);
} catch (const nlohmann::json::exception &) {
  throw InputError("{}: {} is {}, which PEFT does not write; restore the file", file, key,
                   dumpJson(config[key]));
}

} // namespace lfc::runtime
