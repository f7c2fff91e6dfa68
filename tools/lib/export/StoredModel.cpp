#include "tools/lib/export/StoredModel.h"

#include "runtime/support/Json.h"
#include "tools/lib/compiler/ModelConfig.h"

#include <nlohmann/json.hpp>

#include <algorithm>

using nlohmann::json;

namespace lfc::exporter {

std::string StoredModel::config() const {
  return correctedConfig(readModelConfig(folder, adapter.overrides), adapter.overrides);
}

bool StoredModel::hasClassifierBase() const {
  json names = readJsonObject(folder / "config.json")["architectures"];
  return std::ranges::any_of(names, [](const json &name) {
    return name.is_string() && name.get<std::string>().ends_with("ForSequenceClassification");
  });
}

} // namespace lfc::exporter
