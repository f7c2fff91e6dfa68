#pragma once

#include "runtime/device/gpu/Libraries.h"

namespace lfc::runtime::gpu {

/// Compares each kind of library call in the tasks with the host's routines, on a small case and
/// under each algorithm that the library offers for it. Throws InputError on a difference. A kind
/// that has passed is noted in the cache, for this GPU, driver, library and runtime.
///
/// `libraries` has prepared the tasks. The cases have an arena and plans of their own.
void checkLibraries(const GpuInfo &info, const Libraries &libraries,
                    const std::vector<const schema::Task *> &tasks);

} // namespace lfc::runtime::gpu
