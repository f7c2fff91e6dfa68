// A job whose ranks are threads. It is as strict as `Job` allows: `send` returns only once the
// message is received. A deadlock or a message of the wrong length fails the test, with no timer.

#pragma once

#include "runtime/ranks/Job.h"

#include <cstddef>
#include <functional>
#include <string>

namespace lfc::test {

/// Runs `body` on each rank, and returns the size of the largest message. Either no rank may throw,
/// or all the same SharedError, which is then thrown here.
size_t runRanks(int size, const std::function<void(runtime::Job &)> &body);

} // namespace lfc::test
