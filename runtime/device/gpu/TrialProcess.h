// A context that has faulted or hung cannot go on, so trials run in a process of their own. That
// is `lfc-run --try-kernels RANK KIND...`, which reads the artifact and prints its verdicts.

#pragma once

#include "runtime/device/gpu/Trials.h"

namespace lfc::runtime::gpu {

inline constexpr const char *trialFlag = "--try-kernels";

/// The child's side. `arguments` follow the flag.
void serveTrials(const schema::Artifact &artifact, const std::vector<std::string> &arguments);

/// Starts a child, and another after each that a kernel ends, and gives `take` each final verdict.
/// A trial that is not conclusive is made twice.
/// Returns the kinds that are left, where there is no lfc-run or it cannot share the GPU.
std::vector<uint32_t> runTrialsApart(const schema::Artifact &artifact, int rank,
                                     std::vector<uint32_t> kinds,
                                     const std::function<void(const Verdict &)> &take);

} // namespace lfc::runtime::gpu
