#pragma once

#include "test/ptx/Program.h"

namespace lfc::ptx {

/// Decodes every instruction of every kernel, whether or not it will run.
Program parseProgram(std::string_view text);

} // namespace lfc::ptx
