#pragma once

#include "runtime/artifact/Artifact_generated.h"
#include "runtime/device/host/Command.h"

#include <memory>

namespace lfc::runtime::host {

std::unique_ptr<Command> prepareGroupedGemm(const schema::GroupedGemm &gemm,
                                            const Context &context);

} // namespace lfc::runtime::host
