// Which files of a folder are a set's data: a downloaded data set also has a card and other splits.

#pragma once

#include "tools/lfc/Data.h"

namespace lfc::driver {

/// The train split of a folder, or for `data.validation` its validation split or else its test
/// split. Says what it leaves out. A file and a glob's matches are taken as they are. Throws
/// InputError where the folder has no such split, or several, and where `mustBeHeldOut` if it
/// would give the train split.
std::vector<std::filesystem::path> chooseSplit(const DataSet &set, bool mustBeHeldOut);

} // namespace lfc::driver
