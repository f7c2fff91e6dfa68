// Matmuls of FP8 operands, which only an emulated GPU asks for. They are plain loops.

#pragma once

#include "runtime/artifact/Artifact_generated.h"
#include "runtime/device/host/Command.h"

#include <memory>

namespace lfc::runtime::host {

std::unique_ptr<Command> prepareScaledGemm(const schema::Gemm &gemm, const Context &context);
std::unique_ptr<Command> prepareScaledGemm(const schema::GroupedGemm &gemm, const Context &context);

} // namespace lfc::runtime::host
