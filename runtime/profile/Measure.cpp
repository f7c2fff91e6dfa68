#include "runtime/profile/Measure.h"

#include "runtime/device/host/Sharing.h"
#include "runtime/ranks/Agreement.h"
#include "runtime/support/Cache.h"
#include "runtime/support/Units.h"
#include "runtime/train/Start.h"

namespace lfc::runtime {
namespace {

constexpr int measuredSteps = 2;

/// Every step takes the first batch.
Profile measure(const RunContext &context, Start &start) {
  Position &position = start.state.position;
  const Dataset &data = context.data.training;
  Batch batch{&data, position.sequence,
              data.batchSequences(position.sequence, context.batchSize())};
  if (start.rollouts)
    batch = start.rollouts->take(batch, 1);
  SequenceSize size;
  auto takeSteps = [&](int count) {
    for (int taken = 1; taken <= count; ++taken)
      size = start.stepper
                 ->train(batch, ++position.step, ++position.updates, start.plan.learningRate.at(1),
                         taken < count ? std::optional(batch) : std::nullopt)
                 .workload.size;
  };
  Device &device = start.stepper->device();
  Profile profile{.artifact = context.artifact,
                  .pipelineRank = MeshPoint(context.artifact, context.job.rank()).pipelineRank(),
                  .device = device.name(),
                  .ranksOnHost = host::Neighbours::find(context.artifact, context.job).count,
                  .steps = measuredSteps};
  takeSteps(1);
  auto began = std::chrono::steady_clock::now();
  takeSteps(measuredSteps);
  profile.stepSeconds = secondsSince(began) / measuredSteps;
  profile.timings = device.measure([&] { takeSteps(measuredSteps); });
  // An attention's work is given for samples that fill their sequences.
  const schema::Program &program = *context.artifact.programs()->Get(profile.pipelineRank);
  for (Timing &timing : profile.timings)
    if (timing.invocation.action() == schema::Action::Run && size.tokens > 0)
      if (const schema::Command &command =
              *program.tasks()->Get(timing.invocation.index())->commands()->Get(timing.command);
          timing.isReplaced
              ? command.replacement()->is_attention()
              : command.operation_as_Attention() || command.operation_as_AttentionGrad())
        timing.share *=
            size.squares / static_cast<double>(size.tokens * context.artifact.seq_length());
  together(context.job, [&] {
    profile.peakFlops = device.peakFlops();
    profile.copyRate = device.measureCopyRate();
  });
  return profile;
}

} // namespace

std::string profile(const ArtifactFile &artifact, RunOptions options,
                    const std::function<std::string(const Profile &)> &describeRates,
                    const Environment &environment) {
  Job &job = *environment.job;
  checkJob(*artifact, options, job);
  options.checkpoint = {.everySeconds = std::nullopt};
  Log log(job.rank() == 0 ? environment.log : nullptr);
  Data data = openInputs(*artifact, options, job, log);
  RunContext context{*artifact, options, environment, job, data, log};
  Start start = startAfresh(context);
  // An output that cannot be written shows before the steps are taken.
  onFirstRank(job, [&] { publishFile(options.output / "profile.txt", ""); });

  std::string table, events, rates;
  try {
    Profile own = measure(context, start);
    // A pipeline rank's first rank speaks for the others.
    if (job.rank() % (job.size() / artifact->programs()->size()) == 0) {
      table = describeAsTable(own);
      events = describeAsEvents(own);
    }
    if (job.rank() == 0)
      rates = describeRates(own);
  } catch (...) {
    abandon(start.stepper, job);
    throw;
  }
  table = collect(job, table);
  events = collect(job, events);
  onFirstRank(job, [&] {
    publishFile(options.output / "profile.txt", table);
    publishFile(options.output / "profile.json", traceOf(events));
    publishFile(options.output / ratesFileName, rates);
  });
  log.note("wrote {}; and beside it profile.json, which Perfetto opens, and {}, which calibrates "
           "`lfc plan` and `lfc inspect`",
           (options.output / "profile.txt").string(), ratesFileName);
  return table;
}

} // namespace lfc::runtime
