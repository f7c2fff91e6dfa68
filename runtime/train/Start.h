#pragma once

#include "runtime/checkpoint/RunFolder.h"
#include "runtime/rollouts/Rollouts.h"
#include "runtime/step/Stepper.h"
#include "runtime/train/Metrics.h"
#include "runtime/train/Plan.h"
#include "runtime/train/RunContext.h"
#include "runtime/weights/ModelFolder.h"
#include "runtime/weights/TensorTable.h"

namespace lfc::runtime {

struct Start {
  RunState state;
  Plan plan;
  /// Ready for the next step; null if there is none left.
  std::unique_ptr<Stepper> stepper;
  CompanionFiles companions; ///< on rank 0
  SpareTensors spare;
  /// The steps of newer checkpoints that did not load.
  std::vector<uint64_t> damaged;
  /// Where the run trains on its own completions, and has a stepper.
  std::unique_ptr<Rollouts> rollouts;
  /// What the last step trained on.
  Batch trained;
};

// All ranks call these together, and share their InputError.

/// Checks the options, and that the job has the artifact's ranks.
void checkJob(const schema::Artifact &artifact, const RunOptions &options, Job &job);

/// Checks the model's folder too.
Data openInputs(const schema::Artifact &artifact, const RunOptions &options, Job &job, Log &log);

/// Opens the device.
std::unique_ptr<Stepper> makeStepper(const schema::Artifact &artifact, const RunOptions &options,
                                     const Environment &environment, Job &job);

/// As `startRun` does for an empty folder.
Start startAfresh(const RunContext &context);

/// Resumes from the folder's newest whole checkpoint or, where it has none at all, starts from
/// `from`, from the model's weights or from random ones. Writes nothing but the scores of a long or
/// stopped reference pass, and throws ScoringStopped after the latter.
Start startRun(const RunContext &context, RunFolder &folder);

/// Throws what `startRun` would for an empty folder, but opens no device.
void checkStart(const RunContext &context);

/// After an error on this rank alone, collectives may be under way that will never end, and to
/// close the device would wait for them. It is left as it is, for the job is about to be aborted.
void abandon(std::unique_ptr<Stepper> &stepper, const Job &job);

/// Trains on a batch, or on completions of its prompts, and moves the position past it. The record
/// lacks the step's time and the devices' bytes. `next` is as for `Stepper::train`.
StepRecord advance(Start &start, const Batch &given, std::optional<Batch> next = std::nullopt);

/// Where `model` has come to stand for a newer checkpoint, gives the options with the model that
/// the run in `folder` began with. Throws InputError if a new run's output is a model's folder.
RunOptions withOwnParent(RunOptions options, const RunFolder &folder, Job &job, Log &log);

/// An adapter is of no use without its base, so this keeps that from being pruned.
void keepBase(const RunContext &context);

} // namespace lfc::runtime
