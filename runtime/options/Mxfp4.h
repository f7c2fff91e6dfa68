// MXFP4, the 4-bit format of the OCP's microscaling specification.

#pragma once

#include <array>
#include <cstdint>

namespace lfc {

/// So many consecutive elements share a scale, which is a power of two.
constexpr int64_t mxfp4BlockElements = 32;

/// What each E2M1 code stands for, times that.
constexpr std::array<float, 16> mxfp4Values = {0,     0.5,  1,  1.5,  2,  3,  4,  6,
                                               -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};

} // namespace lfc
