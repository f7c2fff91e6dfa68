#pragma once

#include "runtime/options/Optimization.h"

namespace lfc {

// As YAML that is equal just where the meaning is: a digest of its text stands for a file.

std::string describe(const GroupRule &rule);
std::string describe(const std::vector<GroupRule> &rules);
std::string describe(const MuonSettings &muon);

} // namespace lfc
