// What this machine, and the limits placed on this process, allow.

#pragma once

#include "runtime/artifact/Artifact_generated.h"
#include "runtime/device/host/vector/VectorRoutines.h"

#include <filesystem>
#include <optional>
#include <vector>

namespace lfc::runtime::host {

/// Throws InputError unless this processor can run the target's code.
void checkProcessor(const schema::Target &target);

VectorRoutines withPairs(VectorRoutines routines, const PairRoutines &pairs, const char *name);

/// The routines that this processor can run, fastest first.
std::vector<const VectorRoutines *> supportedRoutines();

/// LFC_THREADS, or else a share of the processors that the affinity mask and the control group
/// allow, where so many ranks have each in common.
int threadCount(int ranksInMask = 1, int ranksInGroup = 1);

/// The tightest limits of this process's control group and its ancestors, in version 1 or 2.
struct GroupLimits {
  std::optional<double> processors;
  std::optional<double> memoryBytes;
};
GroupLimits readGroupLimits(const std::filesystem::path &root = "/");

/// Memory and swap, or the control group's limit if that is less.
uint64_t memoryBytes();

/// What the machine could give now without swapping.
uint64_t availableBytes();

/// The size of a core's second-level cache.
int64_t coreCacheBytes();

} // namespace lfc::runtime::host
