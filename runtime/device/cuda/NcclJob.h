#pragma once

#include "runtime/device/Hosting.h"

namespace lfc::runtime::cuda {

std::unique_ptr<Job> openNcclJob(int rank, int size, const ShareText &share);

/// Throws InputError unless this machine has NCCL, and cards for so many ranks.
void checkCardsForAllRanks(int ranks);

} // namespace lfc::runtime::cuda
