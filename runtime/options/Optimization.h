// A recipe's `optimizer` keys that the compiler reads.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace lfc {

/// `{split: out, parts: 3}`, or with `sizes`.
struct SplitSlices {
  bool alongInputs = false;
  int64_t parts = 0;
  std::vector<int64_t> sizes;
};

/// `heads`: a function that the model offers.
struct OfferedSlices {
  std::string title;
};

/// `{file: slices.mlir, function: bands}`.
struct WrittenSlices {
  std::string file;
  std::string function;
  /// The file's text. The recipe's reader leaves it empty, since only a compile needs the file.
  std::string source;
};

/// One of `optimizer.groups`.
struct GroupRule {
  std::string match;
  std::string name; ///< `adamw`, `muon`, `frozen`, or empty for what the parameter takes anyway
  double lrScale = 1;
  std::optional<double> weightDecay;
  std::string color;
  std::variant<std::monostate, SplitSlices, OfferedSlices, WrittenSlices> slice;
};

struct MuonSettings {
  double momentum = 0.95;
  bool nesterov = true;
  int64_t steps = 5;
  std::string coefficients = "simple";
  std::string matmulType = "auto";
  std::string scale = "match_rms_adamw";

  bool operator==(const MuonSettings &) const = default;
};

struct Optimization {
  std::string name = "adamw";
  MuonSettings muon;
  std::vector<GroupRule> rules;
  /// `optimizer.state: 8bit`; see PackedState.h.
  bool packsState = false;
};

} // namespace lfc
