#include "runtime/artifact/ArtifactFile.h"
#include "test/runtime/Fixtures.h"
#include "test/runtime/ToyModel.h"

#include <gmock/gmock.h>

namespace lfc::test {
namespace {

using namespace schema;
using runtime::ArtifactFile;
using testing::HasSubstr;

std::unique_ptr<ViewT> dense(const std::vector<int64_t> &shape) {
  auto view = std::make_unique<ViewT>();
  view->shape = shape;
  view->strides.assign(shape.size(), 1);
  for (size_t axis = shape.size() - 1; axis > 0; --axis)
    view->strides[axis - 1] = view->strides[axis] * shape[axis];
  return view;
}

template <typename OperationType>
OperationType *addCommand(ArtifactT &artifact) {
  auto &command =
      artifact.programs[0]->tasks[0]->commands.emplace_back(std::make_unique<CommandT>());
  command->operation.Set(OperationType());
  return static_cast<OperationType *>(command->operation.value);
}

KernelT &addKernel(ArtifactT &artifact, uint64_t argumentBytes) {
  KernelT &kernel = append(artifact.kernels);
  kernel.name = "k";
  kernel.grid = 1;
  kernel.argument_bytes = {argumentBytes};
  return kernel;
}

/// The toy artifact with one valid command of each kind.
struct Sample {
  Sample() {
    artifact.modules.push_back(std::make_unique<ModuleT>());
    addKernel(artifact, 16);
    launch->arguments = {artifact.programs[0]->arena_bytes - 16};
    gemm->a = dense({2, 3});
    gemm->b = dense({5, 3});
    gemm->transpose_b = true;
    gemm->c = dense({2, 5});
    gemm->bias = dense({5});
    attention->q = dense({2, 3, 4, 8});
    attention->out = dense({2, 3, 4, 8});
    attention->k = dense({2, 3, 2, 8});
    attention->v = dense({2, 3, 2, 8});
    attention->lse = dense({2, 4, 3});
    attention->origin = std::make_unique<Range>(0, 16);
    attention->whole_heads = 8;
    attention->whole_length = 6;
    grad->forward = std::make_unique<AttentionT>(*attention);
    grad->d_out = dense({2, 3, 4, 8});
    grad->dq = dense({2, 3, 4, 8});
    grad->dk = dense({2, 3, 2, 8});
    grad->dv = dense({2, 3, 2, 8});
    grouped->a = dense({7, 3});
    grouped->b = dense({2, 5, 3});
    grouped->transpose_b = true;
    grouped->c = dense({7, 5});
    grouped->offsets = std::make_unique<Range>(0, 12);
    summed->a = dense({7, 3});
    summed->b = dense({7, 5});
    summed->c = dense({2, 3, 5});
    summed->sums_rows = true;
    summed->offsets = std::make_unique<Range>(0, 12);
  }

  ArtifactT artifact = toyArtifact();
  LaunchT *launch = addCommand<LaunchT>(artifact);
  GemmT *gemm = addCommand<GemmT>(artifact);
  AttentionT *attention = addCommand<AttentionT>(artifact);
  AttentionGradT *grad = addCommand<AttentionGradT>(artifact);
  GroupedGemmT *grouped = addCommand<GroupedGemmT>(artifact);
  GroupedGemmT *summed = addCommand<GroupedGemmT>(artifact);
};

/// The same, with one kernel for the launch and the GEMM.
struct ReplacedSample : Sample {
  ReplacedSample() {
    map = &append(addKernel(artifact, 256).tensor_maps);
    *map = {{}, 0, 2, {32, 4}, {64}, {32, 2}, 64};
    replacement.commands = 2;
    replacement.name = "fused matmul";
    tiled = {{}, 1, {0}};
    replacement.trial = std::make_unique<TrialT>();
    operand = &append(replacement.trial->operands);
    operand->view = dense({2, 3});
  }

  std::vector<std::unique_ptr<CommandT>> &commands = artifact.programs[0]->tasks[0]->commands;
  ReplacementT &replacement = *(commands[0]->replacement = std::make_unique<ReplacementT>());
  LaunchT &tiled = append(append(replacement.choices).launches);
  TensorMapT *map = nullptr;
  OperandT *operand = nullptr;
};

/// The toy on two pipeline ranks of two replicas, with a ring, a cut and a collective.
struct RanksSample {
  RanksSample() {
    append(artifact.mesh) = {{}, "tp", 2};
    append(artifact.channels) = {{}, "all", {1, 2}, {}};
    cut = {{}, 0, {2}, {200, 56}, {100, 30}};
    program.rings = {{1024, 64, 3}};
    program.transfers[0]->range = std::make_unique<Range>(1024, 4);
    collective->kind = CollectiveKind::AllGather;
    collective->channel = 1;
    collective->rows = 2;
    collective->source = std::make_unique<Range>(1040, 32);
    collective->target = std::make_unique<Range>(0, 128);
  }

  void permute(std::vector<uint32_t> sources) const {
    collective->kind = CollectiveKind::Permute;
    *collective->target = {0, 32};
    collective->sources = std::move(sources);
  }

  /// Gives the parameter home 0, and puts another at its offset.
  void addNeighbour(std::vector<uint32_t> homeAxes, uint32_t home) {
    parameter.cuts.clear();
    parameter.home_axes = std::move(homeAxes);
    ParameterT &neighbour = append(artifact.model->parameters) = parameter;
    neighbour.name = "b";
    neighbour.home = home;
  }

  ArtifactT artifact = toyArtifact({.microBatchSize = 1, .pipelineRanks = 2, .replicas = 2});
  ProgramT &program = *artifact.programs[0];
  std::vector<Invocation> &train = program.entries[2]->invocations;
  ParameterT &parameter = *artifact.model->parameters[0];
  BucketT &bucket = *artifact.buckets[0];
  CutT &cut = append(parameter.cuts);
  CollectiveT *collective = addCommand<CollectiveT>(artifact);
  WaitT *wait = addCommand<WaitT>(artifact);
};

/// The same, with eight experts' rows going to its four members in rounds: commands 2 to 5.
struct RoutesSample : RanksSample {
  RoutesSample() {
    routes->channel = rows->channel = 1;
    routes->offsets = std::make_unique<Range>(0, 4 * 9 * 4);
    routes->rows = 6;
    routes->capacity = 10;
    repeat->routes = rows->routes = 2;
    repeat->commands = 2;
    repeat->round = std::make_unique<Range>(0, 4);
    rows->kind = CollectiveKind::ToExperts;
    rows->source = std::make_unique<Range>(1024, 6 * 8);
    rows->target = std::make_unique<Range>(0, 10 * 8);
    waitForRows->command = 4;
  }

  RoutesT *routes = addCommand<RoutesT>(artifact);
  RepeatT *repeat = addCommand<RepeatT>(artifact);
  CollectiveT *rows = addCommand<CollectiveT>(artifact);
  WaitT *waitForRows = addCommand<WaitT>(artifact);
};

std::string loadError(const std::string &bytes) {
  return errorOf([&] { ArtifactFile::fromBytes(bytes, "x.lfc"); });
}

TEST(Artifact, LoadsFromAFile) {
  TempFolder temp;
  put(temp / "x.lfc", packArtifact(Sample().artifact));
  EXPECT_EQ(
      ArtifactFile::load(temp / "x.lfc")->programs()->Get(0)->tasks()->Get(0)->commands()->size(),
      6);
  EXPECT_THAT(errorOf([&] { ArtifactFile::load(temp.path()); }), HasSubstr("not a regular file"));
}

TEST(Artifact, RefusesForeignTruncatedAndDamagedFiles) {
  EXPECT_THAT(loadError(""), HasSubstr("x.lfc is not an lfc artifact"));
  EXPECT_THAT(loadError("model: gpt2\nsteps: 10\n"), HasSubstr("not an lfc artifact"));
  std::string bytes = packArtifact(toyArtifact());
  for (size_t size = 8; size < bytes.size(); size += 7)
    EXPECT_THAT(loadError(bytes.substr(0, size)), HasSubstr("truncated"));
  bytes[bytes.size() / 2] ^= 1;
  EXPECT_THAT(loadError(bytes), HasSubstr("checksum"));
}

TEST(Artifact, RefusesANewerVersionWhateverElseItHolds) {
  flatbuffers::FlatBufferBuilder builder;
  flatbuffers::uoffset_t start = builder.StartTable();
  builder.AddElement<uint32_t>(Artifact::VT_FORMAT_VERSION, 7, 0);
  FinishArtifactBuffer(builder, builder.EndTable(start));
  EXPECT_THAT(loadError(runtime::sealArtifact(
                  {reinterpret_cast<const char *>(builder.GetBufferPointer()), builder.GetSize()})),
              HasSubstr("format version 7, but this lfc reads versions up to 2"));
}

TEST(Artifact, SurvivesDamageUnderAValidChecksum) {
  for (std::string body :
       {packArtifact(ReplacedSample().artifact), packArtifact(RoutesSample().artifact)}) {
    body.resize(body.size() - 8);
    size_t refused = 0;
    for (char &byte : body) {
      byte = static_cast<char>(~byte);
      refused += loadError(runtime::sealArtifact(body)).find("x.lfc") != std::string::npos;
      byte = static_cast<char>(~byte);
    }
    EXPECT_GT(refused, body.size() / 2);
  }
}

TEST(Artifact, NamesEachInconsistency) {
  using S = Sample;
  constexpr int64_t huge = int64_t{1} << 62;
  const std::vector<std::pair<std::string, void (*)(S &)>> cases = {
      {"add up to", [](S &s) { s.artifact.programs[0]->memory[0]->bytes += 1; }},
      {"micro-batches of 3", [](S &s) { s.artifact.micro_batch_size = 3; }},
      {"sequences of 0 tokens", [](S &s) { s.artifact.seq_length = 0; }},
      {"not a JSON object", [](S &s) { s.artifact.model->config = "1"; }},
      {"vocabulary has 0", [](S &s) { s.artifact.model->vocabulary = 0; }},
      {"model.logits takes", [](S &s) { s.artifact.model->parameters[0]->shape = {huge, 4}; }},
      {"multiple of 4", [](S &s) { s.artifact.buckets[0]->master = 2; }},
      {"exp_avg takes", [](S &s) { s.artifact.buckets[0]->state[0]->offset = -4; }},
      {"two tensors", [](S &s) { s.artifact.buckets[0]->state[1]->name = "exp_avg"; }},
      {"outside the input block", [](S &s) { s.artifact.inputs[0]->offset = 0; }},
      {"dimension of 0", [](S &s) { s.artifact.inputs[0]->shape = {0}; }},
      {"of extent -1 of 0", [](S &s) { s.artifact.inputs[0]->name = "extent"; }},
      {"cannot have 1 slots", [](S &s) { s.artifact.batching->slots = 1; }},
      {"metric Loss", [](S &s) { s.artifact.outputs[0]->name = "Loss"; }},
      {"stream noise", [](S &s) { s.artifact.inputs[2]->stream = "noise"; }},
      {"lacks its stream", [](S &s) { s.artifact.inputs[2]->stream = ""; }},
      {"an output named grad_norm", [](S &s) { s.artifact.outputs.pop_back(); }},
      {"several outputs named loss", [](S &s) { s.artifact.outputs[1]->name = "loss"; }},
      {"a constant takes", [](S &s) { s.artifact.constants[0]->offset = -1; }},
      {"module 1 of 1", [](S &s) { s.artifact.kernels[0]->module_ = 1; }},
      {"grid of 0", [](S &s) { s.artifact.kernels[0]->grid = 0; }},
      {"blocks of 0", [](S &s) { s.artifact.target->device = DeviceKind::Gpu; }},
      {"command 0 of task task0: it launches kernel 1", [](S &s) { s.launch->kernel = 1; }},
      {"passes 0 arguments", [](S &s) { s.launch->arguments.clear(); }},
      {"an argument takes 16", [](S &s) { s.launch->arguments[0] += 1; }},
      {"location 1 of 1",
       [](S &s) { s.artifact.programs[0]->tasks[0]->commands[1]->location = 1; }},
      {"multiplies [2, 3] by [5, 3]", [](S &s) { s.gemm->transpose_b = false; }},
      {"can be symmetric", [](S &s) { s.gemm->symmetric = true; }},
      {"differ in type", [](S &s) { s.gemm->a->type = ElementType::BF16; }},
      {"c is BF16", [](S &s) { s.gemm->c->type = ElementType::BF16; }},
      {"the bias has shape [2]", [](S &s) { s.gemm->bias = dense({2}); }},
      {"a needs 2 dimensions", [](S &s) { s.gemm->a = dense({6}); }},
      {"last stride", [](S &s) { s.gemm->a->strides[1] = 2; }},
      {"strides [-3, 1]", [](S &s) { s.gemm->a->strides[0] = -3; }},
      {"b takes", [](S &s) { s.gemm->b->strides[0] = huge; }},
      {"the workspace takes", [](S &s) { s.gemm->workspace = std::make_unique<Range>(8, -8); }},
      {"multiplies [7, 3] by [2, 5, 3]", [](S &s) { s.grouped->transpose_b = false; }},
      {"c has shape [6, 5]", [](S &s) { s.grouped->c = dense({6, 5}); }},
      {"b is not dense", [](S &s) { s.grouped->b->strides[0] = 16; }},
      {"offsets of 2 groups have 8 bytes", [](S &s) { *s.grouped->offsets = {0, 8}; }},
      {"list of offsets lies at offset 2", [](S &s) { *s.grouped->offsets = {2, 12}; }},
      {"cannot transpose b", [](S &s) { s.summed->transpose_b = true; }},
      {"7 rows, but b has 6", [](S &s) { s.summed->b = dense({6, 5}); }},
      {"c is BF16, but must be F32", [](S &s) { s.summed->c->type = ElementType::BF16; }},
      {"offsets of 3 groups", [](S &s) { s.summed->c = dense({3, 3, 5}); }},
      {"share 3 kv heads", [](S &s) { s.attention->k = dense({2, 3, 3, 8}); }},
      {"v has shape", [](S &s) { s.attention->v = dense({2, 3, 4, 8}); }},
      {"lse is not dense", [](S &s) { s.attention->lse->strides[0] = 16; }},
      {"not causal", [](S &s) { s.attention->window = 2; }},
      {"origin has 12 bytes", [](S &s) { *s.attention->origin = {0, 12}; }},
      {"the origin takes", [](S &s) { *s.attention->origin = {huge, 16}; }},
      {"no block of 8 heads of 2", [](S &s) { s.attention->whole_length = 2; }},
      {"no random state", [](S &s) { s.attention->dropout = 0.5; }},
      {"command 3 of task task0: dk has shape", [](S &s) { s.grad->dk = dense({2, 3, 4, 8}); }},
      {"runs task 9",
       [](S &s) { s.artifact.programs[0]->entries[0]->invocations[0] = {Action::Run, 9, 0}; }},
      {"micro-batch 2 of 2",
       [](S &s) { s.artifact.programs[0]->entries[2]->invocations[0] = {Action::Run, 0, 2}; }},
      {"micro-batch -1 of 2", [](S &s) { s.artifact.programs[0]->tasks[0]->lead = -1; }},
      {"for a second micro-batch",
       [](S &s) { s.artifact.programs[0]->tasks[0]->commands[1]->second = true; }},
      {"entry named evaluate", [](S &s) { s.artifact.programs[0]->entries.pop_back(); }},
  };
  for (const auto &[message, spoil] : cases) {
    Sample sample;
    spoil(sample);
    EXPECT_THAT(loadError(packArtifact(sample.artifact)), HasSubstr(message));
  }
}

TEST(Artifact, NamesEachInconsistencyAmongRanks) {
  using S = RanksSample;
  const std::vector<std::pair<std::string, void (*)(S &)>> cases = {
      {"nothing was thrown", [](S &) {}},
      {"nothing was thrown", [](S &s) { s.permute({1, 2, 3, 0}); }},
      {"mesh has 0 axes", [](S &s) { s.artifact.mesh.clear(); }},
      {"mesh has 0 ranks", [](S &s) { s.artifact.mesh[2]->size = 0; }},
      {"mesh has 4294967296 ranks", [](S &s) { s.artifact.mesh[2]->size = 1 << 30; }},
      {"2 programs for 3", [](S &s) { s.artifact.mesh[0]->size = 3; }},
      {"on 4 replicas",
       [](S &s) { s.artifact.replica_axes = {1, 2}, s.artifact.global_batch_size = 6; }},
      {"names the pipeline's axis", [](S &s) { s.artifact.replica_axes = {0}; }},
      {"channel names axis 3 of 3", [](S &s) { s.artifact.channels[1]->axes = {3}; }},
      {"pipeline rank 1 twice", [](S &s) { s.artifact.channels[0]->pipeline_ranks = {1, 1}; }},
      {"scratch memory takes", [](S &s) { s.program.scratch_offset += 1; }},

      {"no pipeline rank stores", [](S &s) { s.bucket.pipeline_ranks.clear(); }},
      {"bucket names pipeline rank 2 of 2", [](S &s) { s.bucket.pipeline_ranks = {2}; }},
      {"fields of the same words", [](S &s) { s.bucket.packed = true; }},
      {"shards of 0", [](S &s) { s.bucket.shard_elements = 0; }},
      {"a bucket takes", [](S &s) { s.bucket.shard_elements = 1 << 20; }},
      {"in bucket 1 of 1", [](S &s) { s.parameter.bucket = 1; }},
      {"130 elements from 127 on", [](S &s) { s.parameter.offset = 127; }},
      {"dimension 1 of 1", [](S &s) { s.cut.dimension = 1; }},
      {"cut twice", [](S &s) { append(s.parameter.cuts) = s.cut; }},
      {"model.logits names axis 1 twice", [](S &s) { s.cut.axes = {1}; }},
      {"2 runs but 1 blocks", [](S &s) { s.cut.blocks.pop_back(); }},
      {"not cut into 2 blocks of 27", [](S &s) { s.cut.blocks[1] = 27; }},
      {"add up to 255", [](S &s) { s.cut.runs[1] = 55; }},
      {"overlap at element 0",
       [](S &s) { (append(s.artifact.model->parameters) = s.parameter).name = "b"; }},

      {"nothing was thrown", [](S &s) { s.addNeighbour({2}, 1); }},
      {"overlap at element 0", [](S &s) { s.addNeighbour({2}, 0); }},
      {"overlap at element 0", [](S &s) { s.addNeighbour({2}, 1), s.parameter.home_axes.clear(); }},
      {"b has home 2 of 2", [](S &s) { s.addNeighbour({2}, 2); }},
      {"model.logits names axis 2 twice", [](S &s) { s.parameter.home_axes = {2}; }},

      {"0 slots", [](S &s) { s.program.rings = {{1024, 64, 0}}; }},
      {"a ring takes", [](S &s) { s.program.rings = {{1024, 64, uint64_t{1} << 58}}; }},
      {"does not follow", [](S &s) { s.program.rings.emplace_back(1215, 8, 1); }},
      {"not within its first slot", [](S &s) { *s.collective->source = {1060, 32}; }},
      {"not within its first slot", [](S &s) { *s.collective->source = {1088, 32}; }},
      {"not within its first slot", [](S &s) { *s.collective->source = {1000, 32}; }},
      {"slots of 66 bytes", [](S &s) { s.program.rings = {{1024, 66, 3}}; }},

      {"pipeline rank 0: command 0 of task task0: it uses channel 2 of 2",
       [](S &s) { s.collective->channel = 2; }},
      {"no member of channel 1", [](S &s) { s.artifact.channels[1]->pipeline_ranks = {1}; }},
      {"not 0 equal pieces", [](S &s) { s.collective->rows = 0; }},
      {"not 3 equal pieces", [](S &s) { s.collective->rows = 3; }},
      {"AllGather among 4 has 64 bytes", [](S &s) { *s.collective->target = {0, 64}; }},
      {"but needs 8", [](S &s) { s.collective->kind = CollectiveKind::ReduceScatter; }},
      {"not 16 equal pieces",
       [](S &s) { s.collective->kind = CollectiveKind::AllToAll, s.collective->rows = 4; }},
      {"source and target overlap", [](S &s) { *s.collective->source = {0, 32}; }},
      {"each of its 4 members", [](S &s) { s.permute({1, 0}); }},
      {"member 3 of 4 cannot take from member 3", [](S &s) { s.permute({1, 2, 0, 3}); }},
      {"cannot take from member 4", [](S &s) { s.permute({1, 2, 3, 4}); }},
      {"cannot take from member 1", [](S &s) { s.permute({1, 2, 3, 1}); }},
      {"waits for command 1", [](S &s) { s.wait->command = 1; }},
      {"command 2 of task task0: it waits", [](S &s) { addCommand<WaitT>(s.artifact); }},
      {"nothing waits", [](S &s) { s.program.tasks[0]->commands.pop_back(); }},

      {"has 4 members, not 2", [](S &s) { s.program.transfers[0]->channel = 1; }},
      {"a transfer takes", [](S &s) { *s.program.transfers[0]->range = {1024, 65}; }},
      {"transfer 1 of 1", [](S &s) { s.train.emplace_back(Action::Start, 1, 0); }},
      {"micro-batch 2 of 2", [](S &s) { s.train.emplace_back(Action::Start, 0, 2); }},
      {"slot that is busy", [](S &s) { s.train.back() = {Action::Start, 0, 0}; }},
      {"not under way", [](S &s) { s.train.back() = {Action::Wait, 0, 1}; }},
      {"ends with a transfer under way", [](S &s) { s.train.back() = {Action::Start, 0, 1}; }},
      {"what they start on channel 0", [](S &s) { *s.program.transfers[0]->range = {1024, 8}; }},
      {"what they start on channel 1",
       [](S &s) { *s.artifact.channels[1] = {{}, "tied", {1}, {0, 1}}; }},
  };
  for (const auto &[message, spoil] : cases) {
    RanksSample sample;
    spoil(sample);
    EXPECT_THAT(loadError(packArtifact(sample.artifact)), HasSubstr(message));
  }
}

TEST(Artifact, NamesEachInconsistencyInAnOwnership) {
  // Four members have 8 elements each, and room for 32.
  const std::vector<std::pair<std::string, OwnershipT>> cases = {
      {"nothing was thrown", {{}, 2, 2, {{2, 6, 1, 11, 3, 1, 20}}}},
      {"no replicas of 3 parts", {{}, 3, 1, {}}},
      {"no replicas of 0 parts", {{}, 0, 1, {}}},
      {"member 4 of 4", {{}, 2, 2, {{2, 6, 1, 11, 4, 1, 20}}}},
      {"outside its shards", {{}, 2, 2, {{3, 6, 1, 11, 3, 1, 20}}}},
      {"outside its shards", {{}, 2, 2, {{2, 6, 2, 11, 3, 1, 20}}}},
      {"outside its owner's 32", {{}, 2, 2, {{2, 6, 1, 11, 3, 1, 21}}}}};
  for (const auto &[message, ownership] : cases) {
    RanksSample sample;
    sample.collective->kind = CollectiveKind::ToOwners;
    sample.collective->rows = 1;
    sample.collective->ownership = std::make_unique<OwnershipT>(ownership);
    EXPECT_THAT(loadError(packArtifact(sample.artifact)), HasSubstr(message));
  }
}

TEST(Artifact, NamesEachInconsistencyInRoutes) {
  using S = RoutesSample;
  const std::vector<std::pair<std::string, void (*)(S &)>> cases = {
      {"nothing was thrown", [](S &) {}},
      {"spans pipeline ranks", [](S &s) { s.routes->channel = 0; }},
      {"list of offsets lies at offset 2", [](S &s) { *s.routes->offsets = {2, 144}; }},
      {"148 bytes are not the offsets", [](S &s) { *s.routes->offsets = {0, 148}; }},
      {"128 bytes are not the offsets", [](S &s) { *s.routes->offsets = {0, 128}; }},
      {"16 bytes are not the offsets", [](S &s) { *s.routes->offsets = {0, 16}; }},
      {"cannot pass 0 rows", [](S &s) { s.routes->rows = 0; }},
      {"in rounds of 0", [](S &s) { s.routes->capacity = 0; }},
      {"in rounds of 1", [](S &s) { s.routes->rows = 1 << 30, s.routes->capacity = 1; }},
      {"command 0, which is no earlier Routes", [](S &s) { s.rows->routes = 0; }},
      {"command 9, which is no earlier Routes", [](S &s) { s.repeat->routes = 9; }},
      {"routes are for channel 1", [](S &s) { s.repeat->commands = 0, s.rows->channel = 0; }},
      {"has 2 runs", [](S &s) { s.rows->rows = 2; }},
      {"48 bytes are not 8 rows of F32", [](S &s) { s.routes->rows = 8; }},
      {"80 bytes are not 6 rows", [](S &s) { s.rows->kind = CollectiveKind::FromExperts; }},
      {"80 bytes, but 11 rows need 88", [](S &s) { s.routes->capacity = 11; }},
      {"round has 2 bytes", [](S &s) { *s.repeat->round = {0, 2}; }},
      {"the round takes", [](S &s) { *s.repeat->round = {1 << 30, 4}; }},
      {"3 commands, but 2 follow", [](S &s) { s.repeat->commands = 3; }},
      {"command 6, a Routes",
       [](S &s) { *addCommand<RoutesT>(s.artifact) = *s.routes, s.repeat->commands = 3; }},
      {"not on its routes' channel", [](S &s) { s.rows->channel = 0; }},
      {"not its start", [](S &s) { s.waitForRows->command = 0; }},
      {"not the wait for it", [](S &s) { s.repeat->commands = 1; }},
  };
  for (const auto &[message, spoil] : cases) {
    RoutesSample sample;
    spoil(sample);
    EXPECT_THAT(loadError(packArtifact(sample.artifact)), HasSubstr(message));
  }
}

TEST(Artifact, NamesEachFaultOfAReplacement) {
  using S = ReplacedSample;
  EXPECT_NO_THROW(ArtifactFile::fromBytes(packArtifact(S().artifact), "x.lfc"));
  static constexpr auto copyTo = [](S &s, size_t position) -> ReplacementT & {
    return *(s.commands[position]->replacement = std::make_unique<ReplacementT>(s.replacement));
  };
  const std::vector<std::pair<std::string, void (*)(S &)>> cases = {
      {"is for 7 commands", [](S &s) { s.replacement.commands = 7; }},
      {"does not compute", [](S &s) { s.commands[1]->operation.Set(WaitT()); }},
      {"which has its own", [](S &s) { copyTo(s, 1); }},
      {"no tile choice", [](S &s) { s.replacement.choices.clear(); }},
      {"is empty", [](S &s) { s.replacement.choices[0]->launches.clear(); }},
      {"launches kernel 2", [](S &s) { s.tiled.kernel = 2; }},
      {"replacement has extent 0", [](S &s) { s.replacement.extent = 0; }},
      {"needs a trial", [](S &s) { s.replacement.trial = nullptr; }},
      {"and no other", [](S &s) { copyTo(s, 2); }},
      {"kind 0 differ", [](S &s) { copyTo(s, 2).preferred = true; }},
      {"its trial takes", [](S &s) { s.operand->view->offset = -4; }},
      {"overlaps itself", [](S &s) { s.operand->view->strides[0] = 0; }},
      {"cannot hold Spans", [](S &s) { s.operand->content = Content::Spans; }},
      {"operation is unknown", [](S &s) { s.commands[3]->operation.Set(LaunchesT()); }},
      {"a tensor map lies at offset 8", [](S &s) { s.tiled.arguments = {8}; }},
      {"one of its arguments", [](S &s) { s.map->argument = 1; }},
      {"one stride fewer", [](S &s) { s.map->strides.clear(); }},
      {"multiples of 16 bytes", [](S &s) { s.map->strides = {40}; }},
      {"no wider than its swizzle", [](S &s) { s.map->swizzle = 32; }},
      {"within its argument", [](S &s) { s.map->sizes[1] = 5; }},
  };
  for (const auto &[message, spoil] : cases) {
    S sample;
    spoil(sample);
    EXPECT_THAT(loadError(packArtifact(sample.artifact)), HasSubstr(message));
  }
}

TEST(ArtifactFile, RefusesAMisalignedVector) {
  ArtifactT artifact = toyArtifact();
  artifact.model->parameters[0]->shape = {1, toyVocabulary};
  std::string body = packArtifact(artifact);
  body.resize(body.size() - sizeof(uint64_t));
  // Four bytes on, the first size passes for the length.
  const void *parameter = GetArtifact(body.data())->model()->parameters()->Get(0);
  const uint8_t *field =
      static_cast<const flatbuffers::Table *>(parameter)->GetAddressOf(Parameter::VT_SHAPE);
  *reinterpret_cast<uint32_t *>(const_cast<uint8_t *>(field)) += 4;
  EXPECT_THAT(errorOf([&] { ArtifactFile::fromBytes(runtime::sealArtifact(body), "x.lfc"); }),
              HasSubstr("not a well-formed artifact"));
}

} // namespace
} // namespace lfc::test
