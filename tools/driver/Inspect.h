// What an artifact holds, for people and for programs.

#pragma once

#include "runtime/artifact/Artifact_generated.h"

#include <string>

namespace lfc::driver {

/// One line: parameters, precision, recompute and memory.
std::string summarize(const schema::Artifact &artifact);

std::string describeAsTable(const schema::Artifact &artifact);

std::string describeAsJson(const schema::Artifact &artifact);

} // namespace lfc::driver
