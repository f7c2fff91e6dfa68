#pragma once

#include "runtime/artifact/Artifact_generated.h"
#include "runtime/device/host/Command.h"

#include <memory>

namespace lfc::runtime::host {

std::unique_ptr<Command> prepareGemm(const schema::Gemm &gemm, const Context &context);

/// The best rate that the threads reach on operands in the first-level cache. Takes about 10 ms.
double measurePeakFlops(const VectorRoutines &routines, Workers &workers);

} // namespace lfc::runtime::host
