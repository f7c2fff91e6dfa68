// Where pip puts a vendor's libraries. Python is asked as a program, and only if there is one.

#pragma once

#include <string>
#include <vector>

namespace lfc::runtime::gpu {

/// Those of the active virtualenv, of the active conda environment, LFC_PYTHON, and the path's.
std::vector<std::string> findPythons();

/// Each `package`/*/lib on a Python's module path. None if that Python fails.
std::vector<std::string> libraryFoldersOf(const std::string &python, const std::string &package);

} // namespace lfc::runtime::gpu
