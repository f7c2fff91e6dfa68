#pragma once

#include <cstdint>

namespace lfc::test {

/// How often any thread or library of this process has asked the C library for memory.
int64_t allocationCount();

} // namespace lfc::test
