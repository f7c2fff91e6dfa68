#include "runtime/artifact/Verify.h"

#include "runtime/support/Error.h"
#include "runtime/support/Json.h"

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <string_view>
#include <vector>

namespace lfc::runtime {
namespace {

using namespace schema;
using Shape = std::vector<int64_t>;

/// Sizes saturate here, which no arena reaches, so an overflow fails the next bounds check.
constexpr uint64_t saturated = std::numeric_limits<uint64_t>::max();
constexpr uint64_t maxArenaBytes = uint64_t{1} << 56;
constexpr uint64_t maxCount = std::numeric_limits<int32_t>::max();

uint64_t add(uint64_t a, uint64_t b) { return a > saturated - b ? saturated : a + b; }
uint64_t multiply(uint64_t a, uint64_t b) {
  return b != 0 && a > saturated / b ? saturated : a * b;
}

uint64_t elementBytes(ElementType type) { return type == ElementType::BF16 ? 2 : 4; }

class Verifier {
public:
  Verifier(const Artifact &artifact, const std::string &name) : artifact(artifact), name(name) {}

  void verify() {
    verifyHeader();
    verifyModel();
    verifyInputs();
    verifyOutputs();
    for (const Constant *constant : *artifact.constants())
      verifyRange("a constant", constant->offset(), constant->data()->size());
    for (const Kernel *kernel : *artifact.kernels())
      verifyKernel(*kernel);
    for (const Task *task : *program().tasks())
      verifyTask(*task);
    verifyEntries();
  }

private:
  const Program &program() const { return *artifact.programs()->Get(0); }

  template <typename... Args>
  void require(bool condition, fmt::format_string<Args...> format, Args &&...args) const {
    if (!condition)
      fail(format, fmt::make_format_args(args...));
  }

  [[noreturn]] void fail(fmt::string_view format, fmt::format_args args) const {
    std::string place =
        task ? fmt::format("command {} of task {}: ", command, task->name()->string_view()) : "";
    throw InputError("{} is not a valid artifact: {}{}; compile it again", name, place,
                     fmt::vformat(format, args));
  }

  void verifyRange(std::string_view what, uint64_t offset, uint64_t bytes,
                   uint64_t alignment = 1) const {
    require(add(offset, bytes) <= program().arena_bytes(),
            "{} takes {} bytes at offset {}, outside the arena of {}", what, bytes, offset,
            program().arena_bytes());
    require(offset % alignment == 0, "{} lies at offset {}, which is not a multiple of {}", what,
            offset, alignment);
  }

  void verifyWorkspace(const Range *workspace) const {
    if (workspace)
      verifyRange("the workspace", workspace->offset(), workspace->bytes());
  }

  void verifyHeader() const {
    require(artifact.programs()->size() > 0, "it has no program");
    require(artifact.target()->device() <= DeviceKind::MAX, "its kind of device is unknown");
    require(program().arena_bytes() <= maxArenaBytes, "its arena has {} bytes",
            program().arena_bytes());
    uint64_t used = 0;
    for (const MemoryUse *use : *program().memory())
      used = add(used, use->bytes());
    require(used == program().arena_bytes(), "its memory uses add up to {}, not to the arena's {}",
            used, program().arena_bytes());

    uint64_t micro = artifact.micro_batch_size();
    uint64_t global = artifact.global_batch_size();
    require(micro > 0 && global > 0 && global <= maxCount && global % micro == 0,
            "a global batch of {} rows is not made of micro-batches of {}", global, micro);
    require(artifact.seq_length() > 0 && multiply(micro, artifact.seq_length()) <= maxCount,
            "a micro-batch cannot have {} rows of {} tokens", micro, artifact.seq_length());
  }

  void verifyModel() const {
    const Model &model = *artifact.model();
    require(parseJson(model.config()->string_view(), "the config in " + name).is_object(),
            "its config is not a JSON object");
    require(model.vocabulary() > 0 && model.vocabulary() <= maxCount,
            "its vocabulary has {} tokens", model.vocabulary());
    std::set<std::string> names;
    for (const Parameter *parameter : *model.parameters()) {
      std::string tensor = parameter->name()->str();
      require(names.insert(tensor).second, "two tensors are named {}", tensor);
      uint64_t bytes = sizeof(float);
      for (int64_t size : *parameter->shape()) {
        require(size > 0, "{} has a dimension of {}", tensor, size);
        bytes = multiply(bytes, size);
      }
      require(parameter->bucket() < artifact.buckets()->size(), "{} is in bucket {} of {}", tensor,
              parameter->bucket(), artifact.buckets()->size());
      const Bucket &bucket = *artifact.buckets()->Get(parameter->bucket());
      uint64_t start = multiply(parameter->offset(), sizeof(float));
      verifyRange(tensor, add(bucket.master(), start), bytes, sizeof(float));
      for (const OptimizerState *state : *bucket.state()) {
        std::string stateName = tensor + "." + state->name()->str();
        require(names.insert(stateName).second, "two tensors are named {}", stateName);
        verifyRange(stateName, add(state->offset(), start), bytes, sizeof(float));
      }
    }
  }

  uint64_t bytesOf(InputKind kind) const {
    if (kind == InputKind::Tokens || kind == InputKind::Targets)
      return artifact.micro_batch_size() * artifact.seq_length() * sizeof(int32_t);
    return kind == InputKind::Random ? sizeof(RandomState) : sizeof(float);
  }

  void verifyInputs() const {
    const Range &block = *artifact.input_block();
    verifyRange("the input block", block.offset(), block.bytes());
    for (const Input *input : *artifact.inputs()) {
      require(input->kind() <= InputKind::MAX, "an input is of an unknown kind");
      std::string_view kind = EnumNameInputKind(input->kind());
      const Range &range = *input->range();
      require(range.offset() >= block.offset() &&
                  add(range.offset(), range.bytes()) <= block.offset() + block.bytes(),
              "input {} lies outside the input block", kind);
      require(range.bytes() >= bytesOf(input->kind()), "input {} has {} bytes, but needs {}", kind,
              range.bytes(), bytesOf(input->kind()));
      if (input->kind() != InputKind::Random)
        continue;
      require(input->stream() && input->site(), "a random input lacks its stream or its site");
      std::string_view stream = input->stream()->string_view();
      require(stream == "init" || stream == "attention_dropout" || stream == "hidden_dropout",
              "the random stream {} is unknown", stream);
    }
  }

  void verifyOutputs() const {
    std::multiset<OutputKind> kinds;
    for (const Output *output : *artifact.outputs()) {
      require(output->kind() <= OutputKind::MAX, "an output is of an unknown kind");
      verifyRange("an output", output->offset(), sizeof(float), sizeof(float));
      kinds.insert(output->kind());
    }
    for (OutputKind kind : {OutputKind::LossSum, OutputKind::GradNorm})
      require(kinds.count(kind) == 1, "it needs one {} output", EnumNameOutputKind(kind));
  }

  void verifyKernel(const Kernel &kernel) const {
    std::string_view kernelName = kernel.name()->string_view();
    require(kernel.module_() < artifact.modules()->size(), "kernel {} is in module {} of {}",
            kernelName, kernel.module_(), artifact.modules()->size());
    bool onGpu = artifact.target()->device() == DeviceKind::Cuda;
    require(kernel.grid() > 0 && kernel.grid() <= (onGpu ? maxCount : maxArenaBytes),
            "kernel {} has a grid of {}", kernelName, kernel.grid());
    require(!onGpu || (kernel.block() > 0 && kernel.block() <= 1024),
            "kernel {} has blocks of {} threads", kernelName, kernel.block());
  }

  /// Returns the view's shape.
  Shape verifyView(std::string_view what, const View &view, size_t rank) const {
    require(view.type() == ElementType::F32 || view.type() == ElementType::BF16,
            "{} is neither f32 nor bf16", what);
    require(view.shape()->size() == rank && view.strides()->size() == rank,
            "{} needs {} dimensions", what, rank);
    Shape shape(view.shape()->begin(), view.shape()->end());
    Shape strides(view.strides()->begin(), view.strides()->end());
    require(strides.back() == 1, "{}'s last stride is {}, not 1", what, strides.back());
    uint64_t elements = 1;
    for (size_t axis = 0; axis < rank; ++axis) {
      // Rows may not overlap, and libraries are given 32-bit sizes.
      int64_t leastStride = axis + 1 < rank && shape[axis] > 1 ? shape.back() : 0;
      require(shape[axis] > 0 && static_cast<uint64_t>(shape[axis]) <= maxCount &&
                  strides[axis] >= leastStride,
              "{} has shape {} and strides {}", what, shape, strides);
      elements = add(elements, multiply(shape[axis] - 1, strides[axis]));
    }
    uint64_t size = elementBytes(view.type());
    verifyRange(what, view.offset(), multiply(elements, size), size);
    return shape;
  }

  void verifyView(std::string_view what, const View &view, const Shape &needed,
                  ElementType type) const {
    Shape shape = verifyView(what, view, needed.size());
    require(shape == needed, "{} has shape {}, but needs {}", what, shape, needed);
    require(view.type() == type, "{} is {}, but must be {}", what, EnumNameElementType(view.type()),
            EnumNameElementType(type));
  }

  void verifyLaunch(const Launch &launch) const {
    require(launch.kernel() < artifact.kernels()->size(), "it launches kernel {} of {}",
            launch.kernel(), artifact.kernels()->size());
    const auto &reach = *artifact.kernels()->Get(launch.kernel())->argument_bytes();
    const auto &arguments = *launch.arguments();
    require(arguments.size() == reach.size(), "it passes {} arguments to a kernel that takes {}",
            arguments.size(), reach.size());
    for (uint32_t index = 0; index < arguments.size(); ++index)
      verifyRange("an argument", arguments[index], reach[index]);
  }

  void verifyGemm(const Gemm &gemm) const {
    Shape a = verifyView("a", *gemm.a(), 2);
    Shape b = verifyView("b", *gemm.b(), 2);
    if (gemm.transpose_a())
      std::ranges::reverse(a);
    if (gemm.transpose_b())
      std::ranges::reverse(b);
    require(a[1] == b[0], "it multiplies {} by {}", a, b);
    require(gemm.a()->type() == gemm.b()->type(), "a and b differ in type");
    ElementType result = gemm.c()->type() == ElementType::F32 ? ElementType::F32 : gemm.a()->type();
    verifyView("c", *gemm.c(), {a[0], b[1]}, result);
    if (gemm.bias())
      verifyView("the bias", *gemm.bias(), {b[1]}, result);
    verifyWorkspace(gemm.workspace());
  }

  void verifyAttention(const Attention &attention, const AttentionGrad *grad) const {
    ElementType type = attention.q()->type();
    Shape q = verifyView("q", *attention.q(), 4);
    int64_t kvHeads = verifyView("k", *attention.k(), 4)[2];
    require(q[2] % kvHeads == 0, "{} heads cannot share {} kv heads", q[2], kvHeads);
    Shape kv = {q[0], q[1], kvHeads, q[3]};
    verifyView("k", *attention.k(), kv, type);
    verifyView("v", *attention.v(), kv, type);
    verifyView("out", *attention.out(), q, type);
    verifyView("lse", *attention.lse(), {q[0], q[2], q[1]}, ElementType::F32);
    const auto &strides = *attention.lse()->strides();
    require((q[2] == 1 || strides[1] == q[1]) && (q[0] == 1 || strides[0] == q[2] * q[1]),
            "lse is not dense");

    require(std::isfinite(attention.scale()), "its scale is {}", attention.scale());
    require(attention.window() == 0 || attention.causal(), "it has a window but is not causal");
    require(attention.dropout() >= 0 && attention.dropout() < 1, "its dropout is {}",
            attention.dropout());
    if (attention.dropout() != 0) {
      const Range *random = attention.random();
      require(random && random->bytes() >= sizeof(RandomState), "its dropout has no random state");
      verifyRange("the random state", random->offset(), random->bytes(), alignof(RandomState));
    }
    verifyWorkspace(attention.workspace());

    if (grad) {
      verifyView("d_out", *grad->d_out(), q, type);
      verifyView("dq", *grad->dq(), q, type);
      verifyView("dk", *grad->dk(), kv, type);
      verifyView("dv", *grad->dv(), kv, type);
    }
  }

  void verifyTask(const Task &next) {
    task = &next;
    for (command = 0; command < task->commands()->size(); ++command) {
      const Command &current = *task->commands()->Get(command);
      require(current.location() < artifact.locations()->size(), "it has location {} of {}",
              current.location(), artifact.locations()->size());
      if (const Launch *launch = current.operation_as_Launch())
        verifyLaunch(*launch);
      else if (const Gemm *gemm = current.operation_as_Gemm())
        verifyGemm(*gemm);
      else if (const Attention *attention = current.operation_as_Attention())
        verifyAttention(*attention, nullptr);
      else if (const AttentionGrad *grad = current.operation_as_AttentionGrad())
        verifyAttention(*grad->forward(), grad);
      else
        require(false, "its operation is unknown");
    }
    task = nullptr;
  }

  void verifyEntries() const {
    uint64_t microBatches = artifact.global_batch_size() / artifact.micro_batch_size();
    std::multiset<std::string_view> names;
    for (const Entry *entry : *program().entries()) {
      std::string_view entryName = entry->name()->string_view();
      names.insert(entryName);
      for (const Invocation *invocation : *entry->invocations()) {
        require(invocation->index() < program().tasks()->size(), "entry {} runs task {} of {}",
                entryName, invocation->index(), program().tasks()->size());
        require(invocation->micro_batch() < microBatches, "entry {} takes micro-batch {} of {}",
                entryName, invocation->micro_batch(), microBatches);
      }
    }
    for (std::string_view needed : {"initialize", "refresh", "train", "evaluate"})
      require(names.count(needed) == 1, "it needs one entry named {}", needed);
  }

  const Artifact &artifact;
  const std::string &name;
  /// The command under examination, if any.
  const Task *task = nullptr;
  uint32_t command = 0;
};

} // namespace

void verifyArtifact(const Artifact &artifact, const std::string &name) {
  Verifier(artifact, name).verify();
}

} // namespace lfc::runtime
