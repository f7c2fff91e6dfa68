// What the checks train on, and ask of a server. All of it is drawn from fixed seeds.

#pragma once

#include <filesystem>
#include <string>

namespace lfc::conformance {

/// The base recipe's, which the plain kinds of data are cut to.
inline constexpr int vocabulary = 300, sequenceLength = 96;

enum class Data {
  Random,
  /// Two sequences, so that every step has the same batch.
  OneBatch,
  /// Four runs of three sequences. Each run has a few distinct tokens, of which one is half of all
  /// and some are rare, and they differ from run to run.
  FewTokens,
  /// Twelve of 2 to 161 tokens. Packed, they fill three sequences of 160 and part of a fourth.
  Samples,
  /// Six, of up to 97 tokens a side.
  Pairs
};

/// Returns `data.path`, for a recipe in that folder.
std::string writeData(Data data, const std::filesystem::path &folder);

inline constexpr int servedBatch = 3, servedLength = 320;

/// Lines for `lfc-run --serve`. They score sequences of 2 to 300 tokens, read prompts that share
/// a start with those, and then decode given tokens while the sequences end one by one.
std::string servedRequests();

} // namespace lfc::conformance
