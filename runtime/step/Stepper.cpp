#include "runtime/step/Stepper.h"

#include "runtime/support/Error.h"
#include "runtime/support/Hash.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>

namespace lfc::runtime {

namespace {

/// These bytes are a NaN in f32 and in bf16, and -1 as an integer.
std::vector<std::byte> makePoison() {
  constexpr size_t pieceBytes = 1 << 20;
  const char *setting = std::getenv("LFC_POISON");
  std::string_view text = setting ? setting : "0";
  if (text != "0" && text != "1")
    throw InputError("LFC_POISON is '{}', but must be 0 or 1", text);
  return std::vector(text == "1" ? pieceBytes : 0, std::byte{0xFF});
}

[[noreturn]] void refuseUnknown(std::string_view what, std::string_view name) {
  throw InputError(
      "the artifact has {} named {}, which this lfc does not know; use a newer lfc, or "
      "compile the recipe with this one",
      what, name);
}

void setScalar(std::span<float> input, double value) {
  supply(input, 0, static_cast<float>(value));
}

} // namespace

uint64_t streamSeed(const RunOptions &options, std::string_view stream) {
  const SeedOptions &seeds = options.seeds;
  const std::optional<uint64_t> &own = stream == "init"                ? seeds.init
                                       : stream == "sampling"          ? seeds.sampling
                                       : stream == "data"              ? seeds.data
                                       : stream == "attention_dropout" ? seeds.attentionDropout
                                                                       : seeds.hiddenDropout;
  return own.value_or(options.seed);
}

bool StepResult::isFinite() const { return std::isfinite(loss) && std::isfinite(gradNorm); }

Stepper::Stepper(const schema::Artifact &artifact, int rank, std::unique_ptr<Device> device,
                 const RunOptions &options)
    : inputs(artifact), artifact(artifact), rank(rank), point(artifact, rank),
      ownedDevice(std::move(device)), beta1(options.optimizer.beta1),
      beta2(options.optimizer.beta2), packing(artifact), poison(makePoison()) {
  for (const schema::Constant *constant : *artifact.constants())
    ownedDevice->upload(constant->offset(), std::as_bytes(std::span(constant->data()->data(),
                                                                    constant->data()->size())));
  bindSitesAndExtents(options);
  bindOutputs();
  std::vector<int32_t> coordinates(point.coordinates().begin(), point.coordinates().end());
  supply(inputs.bind<int32_t>("coordinates", coordinates.size()), 0, coordinates);

  auto scalar = [&](std::string_view name) { return inputs.bind<float>(name, 1); };
  const OptimizerOptions &optimizer = options.optimizer;
  double clip = optimizer.clipGradNorm.value_or(0);
  setScalar(scalar("beta1"), beta1);
  setScalar(scalar("beta2"), beta2);
  setScalar(scalar("epsilon"), optimizer.eps);
  setScalar(scalar("weight_decay"), optimizer.weightDecay);
  setScalar(scalar("clip_grad_norm"), clip > 0 ? clip : std::numeric_limits<double>::infinity());
  setScalar(scalar("temperature"), options.temperature);
  setScalar(scalar("epsilon_low"), options.policy.epsilon);
  setScalar(scalar("epsilon_high"), options.policy.epsilonHigh.value_or(options.policy.epsilon));
  learningRate = scalar("learning_rate");
  biasCorrection1 = scalar("bias_correction1");
  biasCorrection2 = scalar("bias_correction2");
  updateNumber = inputs.bind<int32_t>("update_number", 1);
  targetCount = scalar("target_count");
  sequenceCount = scalar("row_count");
  microBatchCount = scalar("micro_batch_count");
  if (artifact.objective() == schema::Objective::Generate)
    return;
  for (bool second : {false, true})
    feeders.emplace_back(artifact, inputs, second);
  if (!artifact.generation()) // else whoever feeds that does
    inputs.checkAllBound();
}

void Stepper::bindSitesAndExtents(const RunOptions &options) {
  for (const schema::Extent *extent : *artifact.extents()) {
    std::string_view name = extent->name()->string_view();
    if (name != "tokens" && name != "targets" && name != "patches")
      refuseUnknown("an extent", name);
    extents.push_back({name == "tokens"    ? &Counts::tokens
                       : name == "targets" ? &Counts::targets
                                           : &Counts::patches});
  }
  extentSizes.resize(extents.size());
  for (const schema::Input *input : *artifact.inputs())
    if (input->name()->string_view() == "extent")
      extents[input->extent()].copies.push_back(inputs.bind<int32_t>(*input, 1).data());
    else if (input->name()->string_view() == "random")
      sites.push_back({inputs.bind<int32_t>(*input, sizeof(schema::RandomState) / sizeof(int32_t)),
                       hashText(input->site()->string_view(),
                                streamSeed(options, input->stream()->string_view())),
                       input->second()});
}

void Stepper::bindOutputs() {
  for (const schema::Output *output : *artifact.outputs()) {
    if (elementsOf(*output) != 1)
      continue;
    if (std::string_view divisor = flatbuffers::GetStringView(output->divisor());
        !divisor.empty() && divisor != "target_count" && divisor != "row_count")
      refuseUnknown("a divisor", divisor);
    scalars.push_back(output);
    scalarOffsets.push_back(output->offset());
  }
  scalarValues.resize(scalars.size());
  metrics.reserve(scalars.size());
}

StepResult Stepper::train(const Batch &batch, uint64_t step, uint64_t update, double rate,
                          std::optional<Batch> next) {
  setScalar(learningRate, rate);
  setScalar(biasCorrection1, 1 - std::pow(beta1, update));
  setScalar(biasCorrection2, 1 - std::pow(beta2, update));
  supply(updateNumber, 0, static_cast<int32_t>(update));
  run("train", batch, step);
  StepResult result{.workload = packing.workload()};
  auto meanwhile = [&] {
    if (next && poison.empty())
      takeHeadStart({*next, step + 1});
  };
  ownedDevice->readOutputs(scalarOffsets, scalarValues, std::ref(meanwhile));

  metrics.clear();
  for (size_t index = 0; index < scalars.size(); ++index) {
    std::string_view name = scalars[index]->name()->string_view();
    std::string_view divisor = flatbuffers::GetStringView(scalars[index]->divisor());
    const SequenceSize &size = result.workload.size;
    uint64_t count = divisor == "row_count" ? size.items : divisor.empty() ? 1 : size.targets;
    float value = scalarValues[index] / static_cast<float>(std::max<uint64_t>(1, count));
    if (name == "loss")
      result.loss = value;
    else if (name == "grad_norm")
      result.gradNorm = value;
    else if (!divisor.empty())
      metrics.push_back({name, value});
  }
  result.metrics = metrics;
  return result;
}

std::pair<float, std::optional<float>> Stepper::evaluate(const Batch &batch) {
  run("evaluate", batch, 0);
  ownedDevice->readOutputs(scalarOffsets, scalarValues, [] {});
  return {*output("loss"), output("accuracy")};
}

void Stepper::run(std::string_view entry, const Counts &own, uint32_t step) {
  counts[0] = own;
  run(entry, Batch(), step);
}

void Stepper::download(std::string_view output, std::span<float> values) {
  ownedDevice->download(findOutput(artifact, output)->offset(), std::as_writable_bytes(values));
}

const schema::Entry &Stepper::entryNamed(std::string_view name) const {
  const auto &entries = *point.program().entries();
  auto found = std::find_if(entries.begin(), entries.end(), [&](const schema::Entry *candidate) {
    return candidate->name()->string_view() == name;
  });
  if (found == entries.end())
    throw RunError("the artifact has no entry named {}; compile it again", name);
  return **found;
}

// Without a pipeline, a step begins with a task that only overwrites gradients and outputs, and
// that reads none of the optimizer's scalars. A pipeline's first task would wait for other ranks.
void Stepper::takeHeadStart(HeadStart next) {
  plan(next.batch);
  fillMicroBatch(next.batch, next.step, 0, /*second=*/false);
  next.isInvoked = artifact.programs()->size() == 1;
  if (next.isInvoked)
    invoke(*entryNamed("train").invocations()->Get(0));
  headStart = next;
}

void Stepper::plan(const Batch &batch) {
  packing.plan(batch);
  setScalar(targetCount, std::max<uint64_t>(1, packing.workload().size.targets));
  setScalar(sequenceCount, std::max<uint64_t>(1, packing.workload().size.items));
  setScalar(microBatchCount, packing.count());
}

void Stepper::run(std::string_view name, const Batch &batch, uint32_t step) {
  if (!poison.empty())
    poisonScratch();
  std::array<std::optional<uint32_t>, 2> filled;
  uint32_t first = 0;
  if (auto own = std::exchange(headStart, {}); own && own->batch == batch && own->step == step) {
    filled[0] = 0;
    first = own->isInvoked ? 1 : 0;
  } else if (batch.data) {
    plan(batch);
  }
  auto fill = [&](uint32_t microBatch, bool second) {
    if (std::exchange(filled[second], microBatch) != microBatch)
      fillMicroBatch(batch, step, microBatch, second);
  };
  const auto &invocations = *entryNamed(name).invocations();
  for (uint32_t index = first; index < invocations.size(); ++index) {
    const schema::Invocation *invocation = invocations[index];
    if (batch.data && !packing.runs(invocation->micro_batch()))
      continue;
    if (invocation->action() == schema::Action::Run) {
      const schema::Task &task = *point.program().tasks()->Get(invocation->index());
      fill(invocation->micro_batch(), /*second=*/false);
      if (task.second_parts())
        fill(invocation->micro_batch() + task.lead(), /*second=*/true);
    }
    invoke(*invocation);
  }
}

void Stepper::invoke(const schema::Invocation &invocation) {
  if (invocation.action() == schema::Action::Run) {
    for (uint32_t index = 0; index < extents.size(); ++index) {
      const schema::Extent &own = *artifact.extents()->Get(index);
      uint64_t runs = (counts[own.second()].*extents[index].count + own.unit() - 1) / own.unit();
      extentSizes[index] =
          std::min<uint64_t>(own.size(), runs - std::min<uint64_t>(runs, own.first()));
      for (int32_t *copy : extents[index].copies)
        *copy = static_cast<int32_t>(extentSizes[index]);
    }
    ownedDevice->setExtents(extentSizes, std::max(counts[0].segments, counts[1].segments));
    ownedDevice->upload(artifact.input_block()->offset(), inputs.bytes());
  }
  ownedDevice->invoke(invocation);
}

void Stepper::poisonScratch() {
  uint64_t end = point.program().arena_bytes();
  for (uint64_t offset = point.program().scratch_offset(); offset < end; offset += poison.size())
    ownedDevice->upload(offset, std::span(poison).first(std::min(poison.size(), end - offset)));
}

void Stepper::fillMicroBatch(const Batch &batch, uint32_t step, uint32_t microBatch, bool second) {
  const AxisList &replicas = *artifact.replica_axes();
  if (batch.data)
    counts[second] =
        feeders[second].fill(batch, packing.sequencesOf(microBatch, point.positionOver(replicas)),
                             packing.sharedPrompts(), reference);
  uint32_t firstSequence = artifact.micro_batch_size() * sideCount(artifact.objective()) *
                           point.countOver(replicas) * microBatch;
  std::array<uint32_t, 3> counter = {step, firstSequence, rank};
  for (const RandomSite &site : sites) {
    if (site.second != second)
      continue;
    uint64_t librarySeed = hashBytes(std::as_bytes(std::span(counter)), site.key);
    schema::RandomState state(site.key, step, firstSequence, librarySeed, 0);
    std::memcpy(site.state.data(), &state, sizeof state);
  }
}

std::optional<float> Stepper::output(std::string_view name) const {
  for (size_t index = 0; index < scalars.size(); ++index)
    if (scalars[index]->name()->string_view() == name)
      return scalarValues[index];
  return std::nullopt;
}

} // namespace lfc::runtime
