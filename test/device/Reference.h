// The schema's commands as plain loops, in double precision.

#pragma once

#include "test/device/Program.h"

#include <array>

namespace lfc::test {

std::array<uint32_t, 4> philox(std::array<uint32_t, 4> counter, std::array<uint32_t, 2> key);

void referenceGemm(Memory &memory, const schema::GemmT &gemm);
/// Both passes.
void referenceAttention(Memory &memory, const schema::AttentionGradT &gradient);

} // namespace lfc::test
