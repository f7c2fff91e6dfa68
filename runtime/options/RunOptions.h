// The recipe keys that are read at run time. Names and defaults are the recipe's, and an empty
// optional stands for `auto` or `none`. The recipe's reader has checked each value's range, and
// `train` checks how the keys fit together. Paths are absolute or relative to the working
// directory.

#pragma once

#include "runtime/options/DataOptions.h"

#include <cstdint>
#include <map>

namespace lfc::runtime {

enum class Init { Pretrained, Random };
enum class Schedule { Constant, Linear, Cosine, Wsd };
enum class DecayShape { Linear, Cosine, OneMinusSqrt };

/// `from`: a new phase that starts at step 0 with a checkpoint's weights.
struct PhaseOptions {
  std::filesystem::path checkpoint; ///< a checkpoint, or a run's folder
  bool keepOptimizer = true;        ///< `optimizer: keep | reset`
  bool continueData = false;        ///< `data: continue | restart`
};

/// `seeds`: a stream without its own seed takes `seed`.
struct SeedOptions {
  std::optional<uint64_t> init;
  std::optional<uint64_t> data;
  std::optional<uint64_t> sampling;
  std::optional<uint64_t> attentionDropout;
  std::optional<uint64_t> hiddenDropout;
};

struct EvalOptions {
  int64_t every = 100;
  int64_t batches = 20;
};

struct OptimizerOptions {
  std::optional<double> lr;
  double beta1 = 0.9;
  double beta2 = 0.95;
  double eps = 1e-8;
  double weightDecay = 0.1;
  std::optional<double> clipGradNorm = 1.0; ///< empty or 0 for no clipping
  Schedule schedule = Schedule::Cosine;
  int64_t warmupSteps = 0;
  std::optional<double> minLr;
  std::optional<int64_t> scheduleSteps;
  std::optional<int64_t> decaySteps;
  DecayShape decayShape = DecayShape::Linear;
};

/// `checkpoint.every` is a count of steps or a time; with neither it is `never`.
struct CheckpointOptions {
  std::optional<int64_t> everySteps;
  std::optional<double> everySeconds = 30 * 60;
  int64_t keep = 2;
  std::optional<int64_t> keepEvery; ///< steps
  bool inBackground = true;

  bool never() const { return !everySteps && !everySeconds; }
};

/// One of `grpo.rewards`: a function of a Python file, or with no function a reward model.
struct RewardOptions {
  std::string source; ///< the file; or the model's folder or hub name
  std::string function;
  double weight = 1;
};

struct PolicyOptions {
  std::vector<RewardOptions> rewards;
  double epsilon = 0.2;
  std::optional<double> epsilonHigh;
};

struct RunOptions {
  /// A Hugging Face folder. It may be empty if the weights come from elsewhere (`init: random`,
  /// `from`), and checkpoints then hold no tokenizer of its.
  std::filesystem::path model;
  /// `model_overrides` as a JSON object. Laid over the folder's config.json, a top-level key at a
  /// time, it must give the artifact's config.
  std::string modelOverrides = "{}";
  Init init = Init::Pretrained;
  std::optional<PhaseOptions> from;
  std::optional<std::filesystem::path> loraInit;
  /// `dpo.reference`, unless that is `start`.
  std::optional<std::filesystem::path> reference;
  std::filesystem::path teacher;
  /// Of `grpo` or `distill`.
  double temperature = 1;
  PolicyOptions policy;

  /// At most one of these two; with neither, one epoch.
  std::optional<int64_t> steps;
  std::optional<double> epochs;
  std::optional<double> timeLimitSeconds;
  /// These two are for the program that starts the ranks.
  std::optional<double> timeoutSeconds;
  int64_t restarts = 0;

  uint64_t seed = 0;
  SeedOptions seeds;
  DataOptions data;
  EvalOptions eval;
  OptimizerOptions optimizer;

  std::filesystem::path output;
  CheckpointOptions checkpoint;

  /// The `moe` keys that the artifact was compiled with, as text, for a resume to report changes.
  std::map<std::string, std::string> expertKeys;
  /// The whole resolved recipe as YAML, which checkpoints store as it is.
  std::string recipe;
};

} // namespace lfc::runtime
