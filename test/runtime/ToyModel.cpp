#include "test/runtime/ToyModel.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

namespace lfc::test {
namespace {

using namespace schema;
using Vector = std::array<float, toyVocabulary>;

constexpr size_t maxTokens = 64;

struct Inputs {
  RandomState initRandom;
  RandomState stepRandom;
  std::array<int32_t, maxTokens> tokens;
  std::array<int32_t, maxTokens> targets;
  ToyJournal::Scalars scalars;
  std::array<int32_t, 4> coordinates;
};

/// A replica has its shard of the first three at their start.
struct Arena {
  Vector master, mean, square, copy, gradient;
  float one; ///< a constant, without which the loss is 0
  float runningLoss, lossSum, gradNorm;
  std::array<float, 3> routerSums;
  float routerBias;
  Inputs inputs;
};

enum ToyTask : uint32_t { Draw, Copy, Accumulate, Update, Score, Report, TaskCount };

void addModel(ArtifactT &artifact, const ToyShape &shape) {
  artifact.model = std::make_unique<ModelT>();
  artifact.optimizer = std::make_unique<OptimizerT>();
  artifact.optimizer->name = "adamw";
  artifact.optimizer->groups = "[]";
  artifact.model->config = shape.config;
  artifact.model->base_prefix = "model.";
  artifact.model->vocabulary = toyVocabulary;
  ParameterT &parameter = append(artifact.model->parameters);
  parameter.name = toyParameter;
  parameter.shape = {toyVocabulary};
  BucketT &bucket = append(artifact.buckets);
  for (uint32_t rank = 0; rank < shape.pipelineRanks; ++rank)
    bucket.pipeline_ranks.push_back(rank);
  bucket.shard_axes = {1};
  bucket.shard_elements = toyVocabulary / shape.replicas;
  bucket.master = offsetof(Arena, master);
  append(bucket.state) = {{}, "exp_avg", offsetof(Arena, mean)};
  append(bucket.state) = {{}, "exp_avg_sq", offsetof(Arena, square)};
}

void addOutput(ArtifactT &artifact, const char *name, uint64_t offset, const char *divisor) {
  append(artifact.outputs) = {{}, name, ElementType::F32, {1}, offset, Reduction::Sum, divisor};
}

void addRouter(ArtifactT &artifact) {
  ParameterT &parameter = append(artifact.model->parameters);
  parameter.name = "router.bias";
  parameter.shape = {1};
  parameter.bucket = artifact.buckets.size();
  BucketT &bucket = append(artifact.buckets);
  bucket.pipeline_ranks = artifact.buckets[0]->pipeline_ranks;
  bucket.shard_elements = 1;
  bucket.master = offsetof(Arena, routerBias);
  for (size_t index = 0; const char *name : {"balance_loss", "z_loss", "busiest_expert"})
    addOutput(artifact, name, offsetof(Arena, routerSums) + 4 * index++, "row_count");
}

void addInputs(ArtifactT &artifact) {
  artifact.input_block = std::make_unique<Range>(offsetof(Arena, inputs), sizeof(Inputs));
  auto add = [&](std::string_view name, size_t offset, size_t bytes, const char *stream = "") {
    InputT &input = append(artifact.inputs);
    input.name = name;
    input.type = bytes > 4 ? ElementType::I32 : ElementType::F32;
    input.shape = {static_cast<int64_t>(bytes / 4)};
    input.offset = offsetof(Arena, inputs) + offset;
    input.stream = stream;
    input.site = "site";
  };
  add("tokens", offsetof(Inputs, tokens), sizeof(Inputs::tokens));
  add("targets", offsetof(Inputs, targets), sizeof(Inputs::targets));
  add("random", offsetof(Inputs, initRandom), sizeof(RandomState), "init");
  add("random", offsetof(Inputs, stepRandom), sizeof(RandomState), "hidden_dropout");
  add("coordinates", offsetof(Inputs, coordinates), sizeof(Inputs::coordinates));
  for (size_t index = 0; std::string_view name : ToyJournal::scalarNames)
    add(name, offsetof(Inputs, scalars) + 4 * index++, 4);
}

void addEntries(ProgramT &program, uint32_t microBatches) {
  for (uint32_t task = 0; task < TaskCount; ++task)
    append(program.tasks).name = "task" + std::to_string(task);
  append(program.entries) = {{}, "initialize", {{Action::Run, Draw, 0}}};
  append(program.entries) = {{}, "refresh", {{Action::Run, Copy, 0}}};
  auto addBatched = [&](const char *name, ToyTask each, ToyTask last) {
    EntryT &entry = append(program.entries) = {{}, name};
    for (uint32_t index = 0; index < microBatches; ++index)
      entry.invocations.emplace_back(Action::Run, each, index);
    entry.invocations.emplace_back(Action::Run, last, 0);
  };
  addBatched("train", Accumulate, Update);
  addBatched("evaluate", Score, Report);
}

/// Pipeline rank 0 sends as its step ends, and the other receives as its own begins.
void addTransfer(ArtifactT &artifact) {
  append(artifact.channels) = {{}, "loss", {}, {0, 1}};
  for (size_t rank : {0, 1}) {
    ProgramT &program = *artifact.programs[rank];
    append(program.transfers).range = std::make_unique<Range>(offsetof(Arena, lossSum), 4);
    auto &train = program.entries[2]->invocations;
    train.insert(rank == 0 ? train.end() : train.begin(),
                 {{Action::Start, 0, 0}, {Action::Wait, 0, 0}});
  }
}

class ToyDevice : public runtime::Device {
public:
  ToyDevice(const Artifact &artifact, runtime::Job &job, ToyJournal &journal)
      : tokenCount(artifact.micro_batch_size() * artifact.seq_length()),
        replicas(artifact.mesh()->Get(1)->size()), shardSize(toyVocabulary / replicas),
        shardStart(job.rank() % replicas * shardSize), job(job), journal(journal),
        arenas(job.size()) {}

  void upload(uint64_t offset, std::span<const std::byte> bytes) override {
    std::memcpy(address(offset, bytes.size()), bytes.data(), bytes.size());
  }
  void download(uint64_t offset, std::span<std::byte> bytes) override {
    if (journal.losesWeights && offset < sizeof arena.master)
      throw std::runtime_error("the device is lost");
    std::memcpy(bytes.data(), address(offset, bytes.size()), bytes.size());
  }
  std::shared_ptr<std::byte> allocateHostMemory(uint64_t bytes) override {
    auto memory = std::make_shared<std::vector<std::byte>>(bytes);
    return {memory, memory->data()};
  }
  uint64_t allocatedBytes() const override { return sizeof arena + job.rank(); }
  double peakFlops() const override { return 1e9; }
  std::string name() const override { return "a toy"; }
  std::vector<runtime::Timing> measure(const std::function<void()> &) override { return {}; }
  double measureCopyRate() override { return 0; }

  void setExtents(std::span<const uint32_t>, uint64_t) override {}
  void invoke(const Invocation &invocation) override {
    if (journal.record)
      journal.actions.push_back(invocation.action());
    if (invocation.action() != Action::Run)
      return;
    uint32_t task = invocation.index();
    for (size_t index = 0; task == Draw && index < shardSize; ++index)
      arena.master[index] =
          static_cast<float>(arena.inputs.initRandom.key() % (shardStart + index + 2)) / 256;
    if (task == Accumulate || task == Score)
      score(task == Accumulate);
    if (task == Update || task == Report)
      sumOverReplicas();
    if (task == Report)
      arena.routerSums.fill(NAN);
    if (task == Update)
      update();
    if (task == Update || task == Copy)
      for (size_t first = 0; const Arena &replica : gatherReplicas())
        std::copy_n(replica.master.begin(), shardSize, &arena.copy[shardSize * first++]);
  }

private:
  std::span<const Arena> gatherReplicas() {
    job.allGather(std::as_bytes(std::span(&arena, 1)), std::as_writable_bytes(std::span(arenas)));
    return std::span(arenas).first(replicas);
  }

  void sumOverReplicas() {
    std::span<const Arena> all = gatherReplicas();
    arena.lossSum = arena.runningLoss = 0;
    arena.gradient = {};
    for (const Arena &replica : all) {
      arena.lossSum += replica.runningLoss;
      for (size_t token = 0; token < toyVocabulary; ++token)
        arena.gradient[token] += replica.gradient[token];
    }
  }

  std::byte *address(uint64_t offset, uint64_t bytes) {
    if (offset + bytes > sizeof arena)
      throw std::logic_error("a copy reaches outside the arena");
    return reinterpret_cast<std::byte *>(&arena) + offset;
  }

  float scalar(std::string_view name) const { return arena.inputs.scalars[name]; }

  void score(bool training) {
    const Inputs &inputs = arena.inputs;
    float count = scalar("target_count");
    if (training && journal.record)
      journal.microBatches.push_back({{inputs.tokens.data(), inputs.tokens.data() + tokenCount},
                                      {inputs.targets.data(), inputs.targets.data() + tokenCount},
                                      inputs.stepRandom,
                                      count,
                                      {inputs.coordinates[0], inputs.coordinates[1]}});
    float total = 0;
    for (float logit : arena.copy)
      total += std::exp(logit);
    for (int32_t target : std::span(inputs.targets).first(tokenCount)) {
      if (target < 0)
        continue;
      arena.runningLoss += arena.one * (std::log(total) - arena.copy[target]);
      for (int32_t token = 0; training && token < toyVocabulary; ++token)
        arena.gradient[token] +=
            (std::exp(arena.copy[token]) / total - (token == target ? 1.0F : 0.0F)) / count;
    }
  }

  void update() {
    uint32_t step = arena.inputs.stepRandom.step();
    float squares = journal.poisoned.contains(step) ? NAN : 0;
    for (float gradient : arena.gradient)
      squares += gradient * gradient;
    arena.gradNorm = std::sqrt(squares);
    for (size_t index = 0; std::isfinite(squares) && index < shardSize; ++index) {
      float gradient = arena.gradient[shardStart + index];
      float &mean = arena.mean[index];
      float &square = arena.square[index];
      mean = std::lerp(gradient, mean, scalar("beta1"));
      square = std::lerp(gradient * gradient, square, scalar("beta2"));
      arena.master[index] -= scalar("learning_rate") * mean / scalar("bias_correction1") /
                             (std::sqrt(square / scalar("bias_correction2")) + scalar("epsilon"));
    }
    arena.gradient = {};
    arena.routerSums = {3, 6, 12};
    ++arena.routerBias;
    if (journal.record)
      journal.updates.push_back(arena.inputs.scalars);
    if (journal.afterUpdate)
      journal.afterUpdate(step);
  }

  size_t tokenCount;
  size_t replicas;
  size_t shardSize;
  size_t shardStart;
  runtime::Job &job;
  ToyJournal &journal;
  Arena arena{};
  std::vector<Arena> arenas; ///< of all ranks
};

} // namespace

ArtifactT toyArtifact(const ToyShape &shape) {
  ArtifactT artifact;
  artifact.format_version = static_cast<uint32_t>(FormatVersion::Current);
  artifact.target = std::make_unique<TargetT>();
  artifact.precision = "f32";
  artifact.seq_length = shape.seqLength;
  artifact.micro_batch_size = shape.microBatchSize;
  artifact.global_batch_size = shape.globalBatchSize;
  artifact.step_flops = 1000;
  append(artifact.mesh) = {{}, "pp", shape.pipelineRanks};
  append(artifact.mesh) = {{}, "dp", shape.replicas};
  artifact.replica_axes = {1};
  ProgramT &program = append(artifact.programs);
  program.arena_bytes = sizeof(Arena);
  program.scratch_offset = shape.readsScratch ? offsetof(Arena, one) : sizeof(Arena);
  append(program.memory) = {{}, "other", sizeof(Arena)};
  artifact.batching = std::make_unique<BatchingT>();
  addOutput(artifact, "loss", offsetof(Arena, lossSum), "target_count");
  addOutput(artifact, "grad_norm", offsetof(Arena, gradNorm), "");
  append(artifact.constants) = {{}, offsetof(Arena, one), {0x00, 0x00, 0x80, 0x3F}};
  artifact.locations = {"toy"};
  addModel(artifact, shape);
  if (shape.hasRouter)
    addRouter(artifact);
  addInputs(artifact);
  addEntries(program, shape.globalBatchSize / shape.microBatchSize / shape.replicas);
  if (shape.pipelineRanks > 1) {
    append(artifact.programs) = program;
    addTransfer(artifact);
  }
  return artifact;
}

std::string packArtifact(const ArtifactT &artifact) {
  flatbuffers::FlatBufferBuilder builder;
  FinishArtifactBuffer(builder, Artifact::Pack(builder, &artifact));
  return runtime::sealArtifact(
      {reinterpret_cast<const char *>(builder.GetBufferPointer()), builder.GetSize()});
}

std::unique_ptr<runtime::Device> openToyDevice(const Artifact &artifact, runtime::Job &job,
                                               ToyJournal &journal) {
  return std::make_unique<ToyDevice>(artifact, job, journal);
}

} // namespace lfc::test
