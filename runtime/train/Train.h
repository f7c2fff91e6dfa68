#pragma once

#include "runtime/artifact/ArtifactFile.h"
#include "runtime/device/backends/Backends.h"
#include "runtime/options/RunOptions.h"
#include "runtime/support/Log.h"

#include <chrono>

namespace lfc::runtime {

enum class Outcome {
  Done,      ///< exit status 0
  Unfinished ///< stopped by a signal or the time limit; exit status 75
};

using DeviceFactory = std::function<std::unique_ptr<Device>(const schema::Artifact &, Job &)>;

/// What a run takes from the process around it.
struct Environment {
  DeviceFactory openDevice = runtime::openDevice;
  /// Receives rank 0's progress and notes.
  std::FILE *log = stderr;
  /// `time_limit` counts from here.
  std::chrono::steady_clock::time_point start = std::chrono::steady_clock::now();
  Job *job = &soleJob();
  /// The command that starts lfc's Python package, which runs reward functions.
  std::vector<std::string> python;
};

/// Starts or resumes the run in `options.output`, handling signals while it trains.
/// Throws InputError before it has touched any output, and RunError afterwards. All ranks call it
/// together. Only an error that is no SharedError, such as a device's in the middle of a step,
/// leaves the others waiting: the caller must then abort the job.
Outcome train(const ArtifactFile &artifact, const RunOptions &options,
              const Environment &environment = {});

/// Throws InputError for keys that are missing or contradict each other. `train` does this itself;
/// a tool may call it first, before it spends time on downloads or compiling.
void checkOptions(const RunOptions &options);

/// Likewise for `grpo.rewards`, whose files must be there.
void checkRewards(const RunOptions &options);

/// Throws InputError if `model`, or a checkpoint that the options start from, was trained through a
/// `graph`. It is for a program that has none.
void checkNeedsNoGraph(const std::filesystem::path &model, const RunOptions &options = {});

/// Throws InputError unless the folders that the options start from are of the artifact's model.
void checkSameModel(const schema::Model &model, const RunOptions &options);

/// Says which keys are set, but have no effect under the chosen schedule.
void noteIdleOptions(const RunOptions &options, Log &log);

/// Throws the InputError that a new run would, short of its output folder and its device, which may
/// be on another machine. Reads the data and the weights through, and writes nothing.
void checkRun(const ArtifactFile &artifact, const RunOptions &options, std::FILE *log = stderr);

} // namespace lfc::runtime
