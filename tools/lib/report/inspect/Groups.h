// What `lfc inspect` says of parameter groups, Muon's slices and their owners.

#pragma once

#include "runtime/artifact/Artifact_generated.h"

#include <nlohmann/json_fwd.hpp>

#include <string>
#include <utility>
#include <vector>

namespace lfc::inspect {

/// Labels and values, for a table.
std::vector<std::pair<std::string, std::string>> groupRows(const schema::Artifact &artifact);

nlohmann::ordered_json groupsAsJson(const schema::Artifact &artifact);
/// Null where nothing takes Muon.
nlohmann::ordered_json muonAsJson(const schema::Artifact &artifact);

} // namespace lfc::inspect
