#include "runtime/artifact/ArtifactFile.h"

#include "runtime/artifact/Checker.h"
#include "runtime/artifact/Objectives.h"

#include <set>

namespace lfc::runtime {
namespace {

using namespace schema;
using namespace verify;

constexpr uint64_t maxAxes = 64;
constexpr uint64_t maxRanks = 1 << 24;
constexpr size_t longestMetricName = 40;

void verifyMesh(const Checker &check) {
  const Artifact &artifact = check.artifact;
  const auto &mesh = *artifact.mesh();
  check.require(mesh.size() > 0 && mesh.size() <= maxAxes, "its mesh has {} axes", mesh.size());
  uint64_t ranks = 1;
  for (const MeshAxis *axis : mesh)
    ranks = multiply(ranks, axis->size());
  check.require(ranks > 0 && ranks <= maxRanks, "its mesh has {} ranks", ranks);
  check.require(artifact.programs()->size() == mesh[0]->size(),
                "it has {} programs for {} pipeline ranks", artifact.programs()->size(),
                mesh[0]->size());
  for (const Channel *channel : *artifact.channels()) {
    check.verifyAxes("a channel", *channel->axes());
    check.verifyPipelineRanks("a channel", *channel->pipeline_ranks());
  }
}

void verifyGeneration(const Checker &check, uint64_t replicas) {
  const Artifact &artifact = check.artifact;
  const Generation *generation = artifact.generation();
  const Rollouts *rollouts = artifact.rollouts();
  const Objective task = artifact.objective();
  check.require(
      (generation != nullptr) == (rollouts || task == Objective::Generate) &&
          (task == Objective::Distill || (rollouts != nullptr) == (task == Objective::Grpo)) &&
          (artifact.teacher() != nullptr) == (task == Objective::Distill),
      "its caches, rollouts or teacher do not suit its task");
  if (generation)
    check.require(generation->sequences() > 0 && generation->chunk_length() > 0 &&
                      generation->chunk_length() <= artifact.seq_length() &&
                      multiply(multiply(generation->sequences(), replicas),
                               artifact.seq_length()) <= maxCount,
                  "it cannot cache {} sequences, in chunks of {} tokens", generation->sequences(),
                  generation->chunk_length());
  if (rollouts)
    check.require(rollouts->generations() > 0 && rollouts->iterations() > 0 &&
                      artifact.global_batch_size() % rollouts->generations() == 0 &&
                      rollouts->max_tokens() > 0 &&
                      rollouts->max_tokens() <= artifact.seq_length() && !artifact.packed() &&
                      !artifact.vision(),
                  "its batch cannot have {} completions of {} tokens for each prompt",
                  rollouts->generations(), rollouts->max_tokens());
}

void verifyBatch(const Checker &check) {
  const Artifact &artifact = check.artifact;
  uint64_t replicas = check.verifyAxes("its list of replica axes", *artifact.replica_axes());
  uint64_t micro = artifact.micro_batch_size();
  uint64_t global = artifact.global_batch_size();
  check.require(micro > 0 && global > 0 && global <= maxCount &&
                    global % multiply(micro, replicas) == 0,
                "a global batch of {} sequences is not made of micro-batches of {} on {} replicas",
                global, micro, replicas);
  check.require(artifact.seq_length() > 0 && multiply(micro, artifact.seq_length()) <= maxCount,
                "a micro-batch cannot have {} sequences of {} tokens", micro,
                artifact.seq_length());
  check.require(artifact.objective() <= Objective::MAX, "its task is unknown");
  verifyGeneration(check, replicas);

  // Any `micro_batch_size` sequences must fit in one micro-batch.
  const Batching &batching = *artifact.batching();
  uint64_t sides = sideCount(artifact.objective());
  check.require(
      batching.pairs_per_row() > 0 && batching.slots() <= maxCount &&
          batching.slots() % sides == 0 &&
          (batching.slots() == 0
               ? sides == 1 || !artifact.packed()
               : !artifact.vision() &&
                     batching.slots() >= multiply(micro * sides, batching.pairs_per_row())),
      "a micro-batch of {} sequences cannot have {} slots", micro, batching.slots());
  check.require(batching.granule() > 0 && batching.least_micro_batches() > 0,
                "its batching has a zero");
  for (const Extent *extent : *artifact.extents())
    check.require(extent->size() > 0 && extent->unit() > 0, "an extent has a zero");
}

uint64_t cellsOf(const Vision &vision) {
  return vision.patches() / vision.merge_size() / vision.merge_size();
}

void verifyVision(const Checker &check) {
  const Vision *vision = check.artifact.vision();
  if (!vision)
    return;
  constexpr uint32_t longestSide = 64;
  uint64_t perCell = uint64_t{vision->merge_size()} * vision->merge_size();
  check.require(!takesPairs(check.artifact.objective()) && vision->patch_size() > 0 &&
                    vision->patch_size() <= longestSide && perCell > 0 &&
                    vision->merge_size() <= longestSide && vision->patches() > 0 &&
                    vision->patches() % perCell == 0 &&
                    multiply(vision->patches(), check.artifact.micro_batch_size()) <= maxCount &&
                    cellsOf(*vision) <= check.artifact.seq_length() && vision->width() > 0 &&
                    vision->width() <= maxCount,
                "it cannot take {} patches of {} pixels a side", vision->patches(),
                vision->patch_size());
}

void verifyArena(const Checker &check, const Program &program) {
  uint64_t bytes = program.arena_bytes();
  check.require(bytes <= maxArenaBytes, "an arena has {} bytes", bytes);
  check.require(program.host_bytes() <= maxArenaBytes, "a program has {} bytes of host memory",
                program.host_bytes());
  uint64_t used = 0;
  for (const MemoryUse *use : *program.memory())
    used = add(used, use->bytes());
  check.require(used == bytes, "its memory uses add up to {}, not to the arena's {}", used, bytes);
  check.verifyInArena(program, "scratch memory", program.scratch_offset(), 0);

  for (const Entry *entry : *program.entries())
    check.require(!entry->held_bytes() ||
                      entry->held_bytes()->size() == entry->invocations()->size(),
                  "an entry's held bytes do not match its invocations");
  const Peak *peak = program.peak();
  if (!peak)
    return;
  check.require(peak->task() < program.tasks()->size() &&
                    peak->command() < program.tasks()->Get(peak->task())->commands()->size(),
                "its peak is at no command");
  for (const Holding *holding : *peak->holdings())
    check.requireIndex("its peak has location", holding->location(),
                       check.artifact.locations()->size());
}

void verifyInEveryArena(const Checker &check, std::string_view what, uint64_t offset,
                        uint64_t bytes, uint64_t alignment = 1) {
  for (const Program *program : *check.artifact.programs())
    check.verifyInArena(*program, what, offset, bytes, alignment);
}

/// Gives its bytes.
template <typename Tensor>
uint64_t verifyTensor(const Checker &check, std::string_view what, const Tensor &tensor) {
  std::string_view name = tensor.name()->string_view();
  check.require(tensor.type() == ElementType::F32 || tensor.type() == ElementType::I32,
                "{} {} is neither f32 nor i32", what, name);
  uint64_t bytes = sizeof(float);
  for (int64_t size : *tensor.shape()) {
    check.require(size > 0, "{} {} has a dimension of {}", what, name, size);
    bytes = multiply(bytes, size);
  }
  verifyInEveryArena(check, fmt::format("{} {}", what, name), tensor.offset(), bytes,
                     sizeof(float));
  return bytes;
}

void verifyInputs(const Checker &check) {
  const Range &block = *check.artifact.input_block();
  verifyInEveryArena(check, "the input block", block.offset(), block.bytes(), sizeof(float));
  for (const Input *input : *check.artifact.inputs()) {
    std::string_view name = input->name()->string_view();
    uint64_t bytes = verifyTensor(check, "input", *input);
    check.require(input->offset() >= block.offset() &&
                      add(input->offset(), bytes) <= block.offset() + block.bytes(),
                  "input {} lies outside the input block", name);
    if (name == "extent")
      check.requireIndex("an input is of extent", input->extent(),
                         check.artifact.extents()->size());
    if (name != "random")
      continue;
    check.require(input->stream() && input->site(), "a random input lacks its stream or its site");
    check.require(bytes == sizeof(RandomState), "a random input has {} bytes", bytes);
    std::string_view stream = input->stream()->string_view();
    check.require(stream == "init" || stream == "sampling" || stream == "attention_dropout" ||
                      stream == "hidden_dropout",
                  "the random stream {} is unknown", stream);
  }
}

void verifyOutputs(const Checker &check) {
  const Artifact &artifact = check.artifact;
  std::set<std::string_view> names;
  for (const Output *output : *artifact.outputs()) {
    std::string_view name = output->name()->string_view();
    uint64_t bytes = verifyTensor(check, "output", *output);
    check.require(names.insert(name).second, "it has several outputs named {}", name);
    check.require(output->reduction() <= Reduction::MAX, "output {} has an unknown reduction",
                  name);
    // A metric's name is written into JSON as it is.
    check.require(!output->divisor() ||
                      (bytes == sizeof(float) && output->type() == ElementType::F32 &&
                       name.size() <= longestMetricName &&
                       name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") ==
                           std::string_view::npos),
                  "metric {} is not one f32 with a short name in lower case", name);
  }
  auto require = [&](std::string_view name, uint64_t count, bool isOptional = false) {
    const Output *output = findOutput(artifact, name);
    check.require(output || isOptional, "it needs an output named {}", name);
    check.require(!output || elementsOf(*output) == count, "output {} needs {} values", name,
                  count);
  };
  const bool trains = artifact.objective() != Objective::Generate;
  if (trains) {
    require("loss", 1);
    require("grad_norm", 1);
    require("margins", multiply(artifact.global_batch_size(), artifact.batching()->pairs_per_row()),
            /*isOptional=*/true);
  }
  const Generation *generation = artifact.generation();
  if (!generation)
    return;
  uint64_t sequences = generation->sequences() *
                       check.verifyAxes("its list of replica axes", *artifact.replica_axes());
  if (!trains && findOutput(artifact, "rewards"))
    return require("rewards", sequences);
  require("draws", 3 * sequences);
  if (trains)
    return;
  require("logits", multiply(sequences, artifact.model()->vocabulary()));
  require("log_probabilities", sequences * generation->chunk_length());
  require("shortfalls", sequences * generation->chunk_length());
  if (const Vision *vision = artifact.vision())
    require("cells", multiply(sequences * cellsOf(*vision), vision->width()));
}

void verifyKernel(const Checker &check, const Kernel &kernel) {
  std::string_view kernelName = kernel.name()->string_view();
  check.require(kernel.module_() < check.artifact.modules()->size(),
                "kernel {} is in module {} of {}", kernelName, kernel.module_(),
                check.artifact.modules()->size());
  bool onGpu = check.artifact.target()->device() == DeviceKind::Gpu;
  check.require(kernel.grid() > 0 && kernel.grid() <= (onGpu ? maxCount : maxArenaBytes),
                "kernel {} has a grid of {}", kernelName, kernel.grid());
  check.require(!onGpu || (kernel.block() > 0 && kernel.block() <= 1024),
                "kernel {} has blocks of {} threads", kernelName, kernel.block());
  check.require(kernel.shared_bytes() <= maxCount, "kernel {} takes {} bytes of shared memory",
                kernelName, kernel.shared_bytes());
  if (kernel.tensor_maps())
    for (const TensorMap *map : *kernel.tensor_maps())
      verifyTensorMap(check, kernel, *map);
}

} // namespace

void verifyArtifact(const Artifact &artifact, const std::string &name) {
  Checker check(artifact, name);
  check.require(artifact.target()->device() <= DeviceKind::MAX, "its kind of device is unknown");
  verifyMesh(check);
  verifyBatch(check);
  verifyVision(check);
  for (const Program *program : *artifact.programs())
    verifyArena(check, *program);
  verifyModel(check);
  verifyInputs(check);
  verifyOutputs(check);
  for (const Constant *constant : *artifact.constants())
    verifyInEveryArena(check, "a constant", constant->offset(), constant->data()->size());
  for (const Kernel *kernel : *artifact.kernels())
    verifyKernel(check, *kernel);
  verifyPrograms(check);
  verifyReplacementKinds(check);
}

} // namespace lfc::runtime
