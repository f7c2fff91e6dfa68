#pragma once

#include "runtime/artifact/Objectives.h"
#include "runtime/data/Images.h"

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace lfc::runtime {

struct RowFormat {
  uint64_t seqLength = 0;
  uint64_t vocabulary = 0;
  schema::Objective objective = schema::Objective::Pretrain;
  bool packed = false;
  uint64_t pairsPerRow = 1;
  /// transformers reads a reward at a sample's last token that is not this one.
  std::optional<int32_t> paddingToken;
  ImageFormat images;
};

/// One row of a data set. Pairs have two *sides*, one after the other in each array. Only
/// construction allocates.
class Row {
public:
  explicit Row(const RowFormat &format);

  /// Leaves only padding: token 0 with no target.
  void clear();
  /// Where the next `count` tokens of a side go, which are one sample; and their targets.
  struct Room {
    std::span<int32_t> tokens, targets;
  };
  Room append(size_t side, uint64_t count);

  std::vector<int32_t> tokens, targets, positions;
  std::vector<int32_t> spans;   ///< two for each token
  std::vector<int32_t> lengths; ///< one for each side
  RowImages images;

  /// A run of the arrays.
  struct Sequence {
    uint32_t first, count;
  };
  /// In a row of pairs: each one's chosen sequence, and then its rejected one.
  std::vector<Sequence> sequences;

private:
  uint64_t seqLength;
};

/// What one row or several hold.
struct RowSize {
  uint64_t tokens = 0, targets = 0;
  /// What the loss of pairs and the terms of routers are means over: pairs, or else rows.
  uint64_t items = 1;
  /// The sum of the squares of the samples' lengths, which attention's work goes by.
  double squares = 0;

  void add(const RowSize &other) {
    *this = {tokens + other.tokens, targets + other.targets, items + other.items,
             squares + other.squares};
  }
  static RowSize ofSample(uint64_t tokens, uint64_t targets) {
    return {tokens, targets, 1, static_cast<double>(tokens) * static_cast<double>(tokens)};
  }
};

/// The rows of one data set, in their stored order.
class RowSource {
public:
  virtual ~RowSource() = default;

  virtual uint64_t rowCount() const = 0;
  /// Adds to a cleared row, and allocates nothing.
  virtual void read(uint64_t number, Row &row) const = 0;
  virtual RowSize sizeOf(uint64_t number) const = 0;
  /// The items of the rows before this one, which may be `rowCount`.
  virtual uint64_t itemsBefore(uint64_t number) const { return number; }
  /// Identifies the content. Checkpoints compare this text.
  virtual const std::string &fingerprint() const = 0;
  /// Throws RunError if its files no longer hold that content.
  virtual void checkUnchanged() const {}
};

} // namespace lfc::runtime
