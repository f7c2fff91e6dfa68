// The schema's commands as plain loops, in double precision.

#pragma once

#include "test/device/Program.h"

namespace lfc::test {

void referenceGemm(Memory &memory, const schema::GemmT &gemm);
/// Both passes.
void referenceAttention(Memory &memory, const schema::AttentionGradT &gradient);

} // namespace lfc::test
