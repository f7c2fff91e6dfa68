#pragma once

#include "runtime/device/gpu/check/Image.h"

#include <string>

namespace lfc::runtime::gpu {

/// Compares what a replacement left in the arena with what its commands did. An image holds each
/// operand with a margin that nothing may change; of a large one, pages from all over it.
class TrialResults {
public:
  TrialResults(const schema::Trial &trial, uint64_t arenaBytes);

  struct Part {
    uint64_t arenaOffset, imageOffset, bytes;
  };
  std::vector<Part> parts;

  uint64_t imageBytes() const { return parts.back().imageOffset + parts.back().bytes; }
  /// What is wrong with the image after the replacement, or nothing.
  std::string differenceOf(Image found, const Image &expected) const;

private:
  /// Neighbouring elements of an operand, from the one with that number on.
  struct Run {
    uint64_t imageOffset, bytes, element;
  };
  struct Operand {
    schema::OperandT given;
    std::vector<Run> runs;
  };

  std::vector<Run> runsOf(const schema::ViewT &view) const;
  std::string differenceIn(const Operand &operand, const Image &found, const Image &expected) const;

  double tolerance;
  /// Without workspaces.
  std::vector<Operand> operands;
};

} // namespace lfc::runtime::gpu
