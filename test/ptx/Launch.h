// What a launch is given, and what it counts.

#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lfc::ptx {

/// When cp.async, TMA and wgmma do their work. A correct kernel gives the same under both.
enum class Order {
  /// As it is issued. The first warp runs until it blocks, and then the next.
  Early,
  /// When a wait needs it. The last warp starts, and gives way after each arrival at an mbarrier.
  Late,
};

struct Launch {
  /// Appends an argument that points to a new tensor map. Dimensions are listed from the innermost,
  /// whose stride is left out. Strides and the swizzle, which may be 0, are in bytes.
  void addTensorMap(const void *tensor, uint32_t elementBytes, const std::vector<uint64_t> &sizes,
                    const std::vector<uint64_t> &strides, const std::vector<uint32_t> &box,
                    uint32_t swizzleBytes);

  int64_t blocks = 1, threads = 32, dynamicSharedBytes = 0;
  /// The parameters' values. One that is an array, as a tensor map passed by value is, is copied
  /// from where its argument points.
  std::vector<void *> arguments;
  /// All the global memory that the kernel may touch, tensor maps included.
  std::vector<std::span<std::byte>> buffers;
  Order order = Order::Early;
  /// Of a larger grid, only so many blocks run, evenly spread from the first to the last.
  int64_t mostBlocksRun = INT64_MAX;
  /// Keeps those of `addTensorMap` alive.
  std::vector<std::shared_ptr<void>> tensorMaps;
};

struct InstructionCount {
  /// These carry the tensor cores' operands, so a kernel's layouts must spare them bank conflicts.
  bool movesTiles() const {
    return opcode.starts_with("ldmatrix") || opcode.starts_with("cp.async");
  }

  int line = 0;
  std::string opcode;
  /// Once for each warp.
  int64_t executed = 0;
  /// Passes over shared memory's banks, beyond the fewest that accesses of this width can take.
  int64_t bankConflicts = 0;
};

struct Counts {
  /// Sums over the instructions whose opcodes start with `prefix`.
  int64_t executed(std::string_view prefix = "") const {
    return sum(&InstructionCount::executed, prefix);
  }
  int64_t bankConflicts(std::string_view prefix = "") const {
    return sum(&InstructionCount::bankConflicts, prefix);
  }

  std::vector<InstructionCount> instructions;

private:
  int64_t sum(int64_t InstructionCount::*field, std::string_view prefix) const {
    int64_t total = 0;
    for (const InstructionCount &count : instructions)
      total += count.opcode.starts_with(prefix) ? count.*field : 0;
    return total;
  }
};

} // namespace lfc::ptx
