// The checks, what they train on, and what they ask of a server. All is drawn from fixed seeds.

#pragma once

#include "tools/lib/conformance/Trial.h"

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

/// For the error in each result, as a share of its norm.
struct Tolerance {
  double most;
  /// Unless this is 0, a result may be off by only that many times its distance from the same run
  /// in f32, both on the CPU.
  double timesRounding = 0;
};

/// A few steps of a tiny model, on the target and on the CPU. Each adds one kind of work to those
/// before it, so the first that fails names the fault.
struct Check {
  const char *name, *covers;
  /// Which of `products`, `experts` and `attention` go to the target's library. The rest are
  /// generated.
  std::vector<std::string> libraries;
  /// A key that the description must have.
  const char *needs;
  /// The members of config.json that differ from a small Llama's.
  const char *config;
  /// As on a command line.
  std::vector<std::string> settings;
  Tolerance tolerance;
  /// Settings that share the work among devices. The CPU keeps to one.
  std::vector<std::string> layout;
  Data data = Data::Random;
  Procedure procedure = Procedure::Train;
};

std::span<const Check> allChecks();

std::string configOf(const Check &check);

/// What a check's settings are laid over. Its model is the folder that it lies in, and it lacks
/// `data`.
extern const char *const recipeText;

} // namespace lfc::conformance
