#pragma once

#include "runtime/device/gpu/check/Image.h"

#include <string>

namespace lfc::runtime::gpu {

/// The data on which a replacement is compared with its commands. An image holds the parts of the
/// arena that the operands lie in, one after another, each with a margin that nothing may change.
class TrialData {
public:
  TrialData(const schema::Trial &trial, uint64_t arenaBytes);

  struct Part {
    uint64_t arenaOffset, imageOffset, bytes;
  };

  /// What is wrong with the image after the replacement, or nothing.
  std::string differenceOf(Image found, const Image &expected) const;

  std::vector<Part> parts;
  /// Before either has run. It is the same in every trial, and has NaN between the operands.
  Image start;
  /// In its spans, if it has any.
  uint64_t samples = 0;

private:
  void draw(const schema::OperandT &operand, uint32_t seed);
  std::string differenceIn(const schema::OperandT &operand, const Image &found,
                           const Image &expected) const;

  double tolerance;
  /// Without workspaces, and with offsets into the image.
  std::vector<std::unique_ptr<schema::OperandT>> operands;
};

} // namespace lfc::runtime::gpu
