// What an artifact holds and what it will cost, for people and for programs.

#pragma once

#include "tools/lib/report/inspect/Facts.h"

namespace lfc::inspect {

std::string describeAsTable(const Facts &facts);
std::string describeAsJson(const Facts &facts);
std::string describeAsPage(const Facts &facts);

} // namespace lfc::inspect
