#include "runtime/train/Checkpointer.h"

#include "runtime/device/host/Machine.h"
#include "runtime/device/host/Sharing.h"
#include "runtime/ranks/Agreement.h"
#include "runtime/support/Units.h"
#include "runtime/weights/SaveTensors.h"

namespace lfc::runtime {
namespace {

TensorTable withSpare(TensorTable table, const SpareTensors &spare) {
  table.add(spare);
  return table;
}

/// The most checkpoints that are on the disk at once beyond those there now, if so many are saved
/// by time as `timed` says.
uint64_t furtherCheckpoints(const CheckpointOptions &options, const Start &start, uint64_t prunable,
                            bool timed) {
  uint64_t first = start.state.position.step, last = start.plan.steps;
  auto before = [&](std::optional<int64_t> period) {
    return period ? (last - 1) / *period - first / *period : 0;
  };
  uint64_t kept = before(options.keepEvery);
  uint64_t saves = timed ? last - first : std::max(before(options.everySteps), kept) + 1;
  auto window = static_cast<uint64_t>(options.keep) + 1;
  return std::max(kept + 1, std::min(saves, window - std::min(window - 1, prunable)));
}

} // namespace

void checkDiskSpace(const RunContext &context, const Start &start, const RunFolder &folder) {
  const CheckpointOptions &options = context.options.checkpoint;
  if (options.never())
    return;
  uint64_t prunable = folder.surplus(1, options.keepEvery).size();
  onFirstRank(context.job, [&] {
    std::optional<uint64_t> free = folder.roomOnDisk();
    auto each = static_cast<double>(checkpointBytes(context.artifact, start.spare));
    for (bool timed : {false, options.everySeconds.has_value()}) {
      uint64_t count = furtherCheckpoints(options, start, prunable, timed);
      if (!free || static_cast<double>(count) * each <= static_cast<double>(*free))
        continue;
      std::string text = fmt::format(
          "the disk of {} has {:.3g} GiB free, but the run {} room for {} more checkpoint{} of "
          "{:.3g} GiB; free some, name another output, or lower checkpoint.keep",
          folder.path().string(), static_cast<double>(*free) / gibibyte,
          timed ? "may need" : "needs", count, count == 1 ? "" : "s", each / gibibyte);
      if (!timed)
        throw InputError("output: {}", text);
      context.log.note("warning: {}", text);
    }
  });
}

Checkpointer::Checkpointer(const RunContext &context, Start &start, RunFolder &folder)
    : RunContext(context), start(start), folder(folder), firstStep(start.state.position.step),
      weights(withSpare(masterWeights(artifact), start.spare)), optimizer(optimizerState(artifact)),
      ownWeights(elementsWrittenBy(job.rank(), weights)),
      ownElements(ownWeights + elementsWrittenBy(job.rank(), optimizer)) {
  if (options.checkpoint.never() || !options.checkpoint.inBackground)
    return;
  auto host = host::Neighbours::find(artifact, job, ownElements * sizeof(float));
  double held = host.offloadedBytes +
                (artifact.target()->device() == schema::DeviceKind::Host ? host.arenaBytes : 0);
  double room = std::min(0.95 * static_cast<double>(host::memoryBytes()) - held,
                         static_cast<double>(host::availableBytes()));
  struct Host {
    double copies, room;
  };
  Host tightest = std::ranges::min(gatherValues(job, Host{host.extraBytes, room}), {},
                                   [](Host each) { return each.room - each.copies; });
  copyFits = tightest.copies <= tightest.room;
  if (!copyFits)
    log.note("a copy of the state would take {:.2f} GiB of a host's memory, where {:.2f} GiB are "
             "spare, so training will wait while each checkpoint is written",
             tightest.copies / gibibyte, std::max(0.0, tightest.room) / gibibyte);
}

Checkpointer::~Checkpointer() {
  if (working.valid())
    working.wait();
  // To free pinned memory waits for the device, which may be waiting for a rank that has failed.
  if (std::uncaught_exceptions() > 0 && job.size() > 1 &&
      artifact.target()->device() != schema::DeviceKind::Host)
    std::ignore = std::make_unique<std::shared_ptr<std::byte>>(std::move(copy)).release();
}

void Checkpointer::prepare() try {
  if (copyFits && !copy && ownElements > 0)
    copy = start.stepper->device().allocateHostMemory(ownElements * sizeof(float));
} catch (const std::exception &) {
  copyFits = false;
}

bool Checkpointer::isSaved() const {
  return !folder.steps().empty() && folder.steps().front() == start.state.position.step;
}

void Checkpointer::beginSave() {
  auto began = Clock::now();
  finish();
  if (double waited = secondsSince(began); waited > 5)
    log.note("waited {:.0f} s for the last checkpoint to be written; checkpoint.every is shorter "
             "than that takes",
             waited);
  prepare();
  if (std::ranges::count(gatherValues<char>(job, copyFits), 0) > 0)
    return save();
  together(job, [&] { data.checkUnchanged(); });
  start.stepper->dropHeadStart();
  state = start.state;
  std::span values(reinterpret_cast<float *>(copy.get()), ownElements);
  orGiveUp([&] {
    draft = folder.beginDraft(state.position.step);
    collectTensors(values.first(ownWeights), weights, start.stepper->device(), job);
    collectTensors(values.subspan(ownWeights), optimizer, start.stepper->device(), job);
  });
  begin(
      [this, values] {
        ownTerms = {writeCollected(draft, values.first(ownWeights), weights, job.rank()),
                    writeCollected(draft / optimizerFolder, values.subspan(ownWeights), optimizer,
                                   job.rank())};
      },
      [this] { publish(sumOver(job, ownTerms)); });
}

void Checkpointer::save() {
  finish();
  if (isSaved())
    return;
  together(job, [&] { data.checkUnchanged(); });
  start.stepper->dropHeadStart();
  state = start.state;
  Device &device = start.stepper->device();
  orGiveUp([&] {
    draft = folder.beginDraft(state.position.step);
    publish({saveTensors(draft, weights, device, job),
             saveTensors(draft / optimizerFolder, optimizer, device, job)});
  });
  finish();
}

void Checkpointer::publish(Fingerprints fingerprints) {
  std::vector<uint64_t> trusted, doubted;
  for (uint64_t step : folder.surplus(options.checkpoint.keep, options.checkpoint.keepEvery))
    (step >= firstStep ? trusted : doubted).push_back(step);
  begin(
      [this, fingerprints, trusted] {
        if (job.rank() != 0)
          return;
        folder.checkHeld();
        OutputFile(folder.metricsPath()).sync();
        if (artifact.rollouts())
          OutputFile(folder.rolloutsPath()).sync();
        start.stepper->reference.save(draft, artifact);
        completeCheckpoint(draft, artifact, state, fingerprints, options.recipe, start.companions);
        folder.publishDraft(state.position.step, options.checkpoint.keepEvery);
        removeAll(trusted);
      },
      [this, trusted, doubted] {
        folder.notePublished(state.position.step);
        log.note("saved {}", folder.checkpointPath(state.position.step).string());
        noteRemoved(trusted);
        audit(doubted);
      });
}

// A damaged checkpoint is never deleted, so each of these is read through first.
void Checkpointer::audit(const std::vector<uint64_t> &steps) {
  if (steps.empty())
    return;
  uint64_t step = steps.back();
  std::vector rest(steps.begin(), steps.end() - 1);
  begin(
      [this, step] {
        int shares = std::min(job.size(), mostAuditors);
        try {
          ownTerms = job.rank() < shares ? auditCheckpoint(folder.checkpointPath(step), artifact,
                                                           job.rank(), shares)
                                         : Fingerprints();
        } catch (const InputError &) {
          ownTerms = {1, 1};
        }
      },
      [this, step, rest] {
        if (sumOver(job, ownTerms) != Fingerprints()) {
          folder.setAside(step);
          return audit(rest);
        }
        begin([this, step] { removeAll({step}); },
              [this, step, rest] {
                noteRemoved({step});
                audit(rest);
              });
      });
}

void Checkpointer::removeAll(const std::vector<uint64_t> &steps) {
  for (uint64_t step : steps)
    if (std::string obstacle = job.rank() == 0 ? folder.remove(step) : ""; !obstacle.empty())
      warnings.push_back(obstacle);
}

void Checkpointer::noteRemoved(const std::vector<uint64_t> &steps) {
  for (uint64_t step : steps)
    folder.noteRemoved(step);
  for (const std::string &warning : std::exchange(warnings, {}))
    log.note("warning: {}", warning);
}

void Checkpointer::begin(std::function<void()> work, std::function<void()> then) {
  working = std::async(std::launch::async, std::move(work));
  conclude = std::move(then);
}

bool Checkpointer::isBusy() const {
  return working.valid() && working.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

void Checkpointer::advance() {
  std::function<void()> then = std::exchange(conclude, nullptr);
  orGiveUp([&] { together(job, [&] { working.get(); }); });
  then();
}

void Checkpointer::finish() {
  while (isUnderWay())
    advance();
}

void Checkpointer::orGiveUp(const std::function<void()> &work) try {
  work();
} catch (const Shared<RunError> &error) {
  if (job.rank() == 0)
    folder.discardDraft();
  throw Shared<RunError>("saving step {} failed: {}. {}", state.position.step, error.what(),
                         folder.steps().empty()
                             ? "The run has no earlier checkpoint"
                             : "Earlier checkpoints are whole, and the same command resumes");
}

} // namespace lfc::runtime
