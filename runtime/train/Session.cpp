#include "runtime/train/Session.h"

#include "runtime/support/Units.h"
#include "runtime/weights/Placement.h"
#include "runtime/weights/ShardAccess.h"

namespace lfc::runtime {

/// One global batch, of which an epoch consists.
class Session::FedSequences final : public SequenceSource {
public:
  explicit FedSequences(const schema::Artifact &artifact)
      : length(artifact.seq_length()), capacity(artifact.global_batch_size()) {}

  uint64_t sequenceCount() const override { return capacity; }
  uint64_t fedCount() const { return tokens.size() / length; }
  const std::string &fingerprint() const override { return name; }

  void read(uint64_t number, Sequence &sequence) const override {
    std::span own = targetsOf(number);
    Sequence::Room room = sequence.append(0, own.size());
    std::copy_n(&tokens[number * length], own.size(), room.tokens.begin());
    std::ranges::copy(own, room.targets.begin());
  }

  SequenceSize sizeOf(uint64_t number) const override {
    std::span own = targetsOf(number);
    return SequenceSize::ofSample(
        own.size(), std::ranges::count_if(own, [](int32_t each) { return each >= 0; }));
  }

  std::vector<int32_t> tokens, targets;

private:
  /// What follows the last target is padding.
  std::span<const int32_t> targetsOf(uint64_t number) const {
    std::span own = std::span(targets).subspan(number * length, length);
    while (!own.empty() && own.back() < 0)
      own = own.first(own.size() - 1);
    return own;
  }

  uint64_t length, capacity;
  std::string name = "rows fed through the API";
};

namespace {

RunOptions forSession(const schema::Artifact &artifact, RunOptions options) {
  if (rankCount(artifact) > 1 || artifact.packed() ||
      (artifact.objective() != schema::Objective::Pretrain &&
       artifact.objective() != schema::Objective::Sft))
    throw InputError("the API takes an artifact of one rank, for the task pretrain or sft, without "
                     "data.pack; run any other with lfc-run");
  const OptimizerOptions &optimizer = options.optimizer;
  if (!options.steps && optimizer.schedule != Schedule::Constant && !optimizer.scheduleSteps)
    throw InputError("the learning rate's schedule needs the run's length; set steps, or "
                     "optimizer.schedule=constant");
  options.steps = options.steps.value_or(INT32_MAX);
  options.epochs.reset();
  options.data = {.paths = {{"random"}}, .shuffle = false};
  options.checkpoint = {.keep = options.checkpoint.keep,
                        .keepEvery = options.checkpoint.keepEvery,
                        .inBackground = false};
  checkOptions(options);
  checkSameModel(*artifact.model(), options);
  return options;
}

} // namespace

Session::Session(const schema::Artifact &artifact, RunOptions given)
    : artifact(artifact), options(forSession(artifact, std::move(given))), log(stderr),
      sequences(std::make_shared<FedSequences>(artifact)),
      data{Dataset({{sequences, 0, sequences->sequenceCount()}}, sequenceFormatOf(artifact), false,
                   0)},
      context{artifact, options, environment, soleJob(), data, log},
      folder(options.output.empty() ? nullptr
                                    : std::make_unique<RunFolder>(options.output, soleJob(), log)),
      start(begin()), entries(masterWeights(artifact).entries) {
  if (!start.stepper)
    throw InputError("the run in {} has taken its {} steps; raise steps, or name another output",
                     options.output.string(), start.plan.steps);
  std::ranges::move(optimizerState(artifact).entries, std::back_inserter(entries));
  if (!folder)
    return;
  folder->claim(RunLock::WhenLost::FailChecks);
  folder->tidy(start.damaged, options.checkpoint.keepEvery);
  folder->clearFinal();
  keepBase(context);
  metrics.emplace(folder->metricsPath(), position().step);
  checkpointer.emplace(context, start, *folder);
}

Start Session::begin() {
  if (!folder)
    return startAfresh(context);
  options = withOwnParent(options, *folder, soleJob(), log);
  return startRun(context, *folder);
}

Session::~Session() { start.stepper->device().bindThread(); }

void Session::feed(std::span<const int32_t> tokens, std::span<const int32_t> targets) {
  uint64_t length = artifact.seq_length(), vocabulary = artifact.model()->vocabulary();
  if (tokens.empty() || tokens.size() > sequences->sequenceCount() * length)
    throw InputError("the batch has {} sequences, but must have from 1 to global_batch_size, {}",
                     tokens.size() / length, sequences->sequenceCount());
  for (size_t at = 0; at < tokens.size(); ++at)
    if (bool isBad = tokens[at] < 0 || std::cmp_greater_equal(tokens[at], vocabulary);
        isBad || std::cmp_greater_equal(targets[at], vocabulary))
      throw InputError("{} {} of sequence {} is {}, but the model's vocabulary has ids 0 to {}",
                       isBad ? "token" : "target", at % length, at / length,
                       isBad ? tokens[at] : targets[at], vocabulary - 1);
  sequences->tokens.assign(tokens.begin(), tokens.end());
  sequences->targets.resize(targets.size());
  std::ranges::transform(targets, sequences->targets.begin(),
                         [](int32_t target) { return std::max(target, -1); });
}

StepRecord Session::step() {
  if (sequences->fedCount() == 0)
    throw InputError("no batch has been fed yet");
  if (position().step == start.plan.steps)
    throw InputError("the run has taken its {} steps; set steps higher before it starts",
                     start.plan.steps);
  if (folder)
    folder->checkHeld();
  start.stepper->device().bindThread();
  auto began = Clock::now();
  uint64_t first = position().sequence;
  StepRecord record = advance(start, {&data.training, first, sequences->fedCount()});
  start.state.position.sequence = first + sequences->sequenceCount();
  record.seconds = secondsSince(began);
  record.deviceBytes = start.stepper->device().allocatedBytes();
  if (metrics)
    metrics->append(record);
  return record;
}

fs::path Session::save() {
  if (!folder)
    throw InputError("there is no folder to save in; set output before the run starts");
  folder->checkHeld();
  start.stepper->device().bindThread();
  checkpointer->save();
  if (position().step == start.plan.steps)
    folder->markFinal(position().step);
  return folder->checkpointPath(position().step);
}

void Session::read(const TensorTable::Entry &tensor, std::span<float> values) {
  start.stepper->device().bindThread();
  Placement own(artifact, *tensor.parameter, 0);
  own.forEachStretch(own.stored(), [&](Stretch stretch) {
    downloadValues(start.stepper->device(), tensor, own.indexInShard(stretch.local),
                   values.subspan(stretch.named, stretch.count));
  });
}

} // namespace lfc::runtime
