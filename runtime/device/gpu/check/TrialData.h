#pragma once

#include "runtime/device/gpu/check/Image.h"

#include <span>
#include <string>

namespace lfc::runtime::gpu {

/// What a replacement and its commands are tried on. Operands may take gigabytes, so the host holds
/// only a pattern that repeats.
class TrialData {
public:
  explicit TrialData(const schema::Trial &trial);

  /// A range of the arena. It is the same in every trial, and has NaN between an operand's rows.
  struct Fill {
    uint64_t offset, bytes;
    Image pattern;
  };
  std::vector<Fill> fills;
  /// In its spans, if it has any.
  uint64_t samples = 0;

private:
  void draw(const schema::OperandT &operand, uint32_t seed, Fill &fill);
};

} // namespace lfc::runtime::gpu
