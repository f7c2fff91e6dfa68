// The schema's commands as plain loops, in double precision.

#pragma once

#include "test/device/Program.h"

namespace lfc::test {

void referenceGemm(Memory &memory, const schema::GemmT &gemm);
/// `offsets` stands for the command's own, and must be in order.
void referenceGroupedGemm(Memory &memory, const schema::GroupedGemmT &gemm,
                          const std::vector<int32_t> &offsets);
/// Both passes. Of an origin, it heeds the first head and the places in a KV cache.
void referenceAttention(Memory &memory, const schema::AttentionGradT &gradient);

} // namespace lfc::test
