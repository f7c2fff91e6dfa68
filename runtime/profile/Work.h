// What a command asks of its device, for the profiler and the cost model alike.

#pragma once

#include "runtime/artifact/Tables.h"

#include <array>
#include <optional>
#include <string_view>

namespace lfc::runtime {

/// The kinds of arithmetic that have a rate of their own. The first four are dense matmuls.
/// `Generated` is a plain kernel for a matmul or attention, and the last two are our tensor-core
/// kernels.
enum class Arithmetic {
  F32,
  Bf16,
  Fp8,
  Fp8Blocks,
  Grouped,
  GroupedFp8,
  Attention,
  Generated,
  OwnMatmul,
  OwnAttention
};

inline constexpr std::array<std::string_view, 10> arithmeticNames = {
    "f32",         "bf16",      "fp8",       "fp8_blocks", "grouped",
    "grouped_fp8", "attention", "generated", "own_matmul", "own_attention"};

/// With experts evenly loaded. Each element of an operand moves once.
struct Work {
  std::optional<Arithmetic> arithmetic;
  double flops = 0, bytes = 0;

  /// The roofline: the longer of the arithmetic and of moving the bytes. A rate of 0 is unknown.
  double secondsAt(double flopRate, double byteRate) const;
};

/// 0 for none.
double bytesIn(const schema::View *view);

/// Nothing for a command that only communicates or waits.
std::optional<Work> workOf(const schema::Command &command);
Work workOf(const schema::Replacement &replacement);

} // namespace lfc::runtime
