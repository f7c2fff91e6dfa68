// A schedule is only a table: the order in which each pipeline rank does the three parts of each of
// its stages, for each micro-batch. Transfers and memory follow from it.

#pragma once

#include "llvm/ADT/SmallVector.h"
#include "llvm/ADT/StringRef.h"

#include <array>
#include <optional>
#include <string>
#include <vector>

namespace lfc::passes {

enum class Part { Forward, InputGradient, WeightGradient };

/// What one task does: these consecutive parts of a stage.
struct Piece {
  int64_t stage = 0;
  Part first = Part::Forward, last = Part::Forward;

  /// Such as `IW`.
  std::string letters() const;
  auto operator<=>(const Piece &) const = default;
};

struct Work {
  Piece piece;
  int64_t microBatch = 0;

  auto operator<=>(const Work &) const = default;
};

/// What a rank does with no transfer in between: one work, or a pair that need nothing of each
/// other.
struct Turn {
  llvm::SmallVector<Work, 2> works;
  int64_t end = 0; ///< if each part takes one unit of time
};

int64_t stageCount(llvm::StringRef schedule, int64_t ranks, int64_t chunks);

class Schedule {
public:
  /// Empty for an unknown name. Parts that always follow one another make one piece.
  /// Without `pairs`, each turn has one work.
  static std::optional<Schedule> named(llvm::StringRef name, int64_t ranks, int64_t chunks,
                                       int64_t microBatches, bool forwardOnly, bool pairs);

  int64_t stages() const { return std::ssize(ranksOfStages); }
  int64_t rankOf(int64_t stage) const { return ranksOfStages[stage]; }
  Piece pieceOf(int64_t stage, Part part) const { return pieces[stage][static_cast<size_t>(part)]; }
  /// For each rank, in order. Each piece takes the micro-batches in theirs.
  const std::vector<std::vector<Turn>> &turns() const { return table; }

private:
  void findPieces(const std::vector<std::vector<Work>> &orders);
  void play();

  std::vector<int64_t> ranksOfStages;
  std::vector<std::array<Piece, 3>> pieces;
  std::vector<std::vector<Turn>> table;
};

} // namespace lfc::passes
