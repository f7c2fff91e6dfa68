#include "runtime/step/Stepper.h"

namespace lfc::runtime {
namespace {

/// FP8 saturates, and so never shows the first.
bool holdsOnlyFinite(Device &device, const schema::View &view, std::optional<int64_t> rows) {
  bool isWide = view.type() == schema::ElementType::F32;
  if (!isWide && view.type() != schema::ElementType::BF16)
    return true;
  std::vector<int64_t> shape(view.shape()->begin(), view.shape()->end());
  shape[0] = std::clamp<int64_t>(rows.value_or(shape[0]), 0, shape[0]);
  int64_t span = 1, lines = 1;
  for (uint32_t axis = 0; axis < shape.size(); ++axis) {
    span += (shape[axis] - 1) * view.strides()->Get(axis);
    lines *= axis + 1 < shape.size() ? shape[axis] : 1;
  }
  if (shape[0] == 0)
    return true;
  // The half of an f32 that has its exponent is a bf16.
  int64_t halves = isWide ? 2 : 1;
  std::vector<uint16_t> words(span * halves);
  device.download(view.offset(), std::as_writable_bytes(std::span(words)));
  for (int64_t line = 0; line < lines; ++line) {
    int64_t first = 0;
    for (int64_t rest = line, axis = std::ssize(shape) - 2; axis >= 0; rest /= shape[axis--])
      first += rest % shape[axis] * view.strides()->Get(axis);
    for (int64_t element = first; element < first + shape.back(); ++element)
      if ((words[(element + 1) * halves - 1] & 0x7f80) == 0x7f80)
        return false;
  }
  return true;
}

struct Operand {
  const schema::View *view;
  const char *role;
  /// Where only the first so many hold anything.
  std::optional<int64_t> rows;
};

std::array<const char *, 3> rolesIn(schema::Phase phase) {
  if (phase == schema::Phase::InputGradient)
    return {"the gradient of the output", "the weight", "the gradient of the input"};
  if (phase == schema::Phase::WeightGradient)
    return {"the gradient of the output", "the gradient of the output",
            "the gradient of the weight"};
  return {"the input", "the weight", "the output"};
}

/// What it reads comes first.
std::vector<Operand> operandsOf(const schema::Command &command, Device &device) {
  auto [a, b, c] = rolesIn(command.phase());
  if (const schema::Gemm *gemm = command.operation_as_Gemm())
    return {{gemm->a(), a}, {gemm->b(), b}, {gemm->bias(), "the bias"}, {gemm->c(), c}};
  if (const schema::GroupedGemm *gemm = command.operation_as_GroupedGemm()) {
    int32_t rows = 0;
    device.download(gemm->offsets()->offset() + gemm->offsets()->bytes() - sizeof rows,
                    std::as_writable_bytes(std::span(&rows, 1)));
    if (gemm->sums_rows())
      return {{gemm->a(), a, rows}, {gemm->b(), b, rows}, {gemm->c(), c}};
    return {{gemm->a(), a, rows}, {gemm->b(), b}, {gemm->c(), c, rows}};
  }
  if (const schema::Attention *attention = command.operation_as_Attention())
    return {{attention->q(), "the queries"},
            {attention->k(), "the keys"},
            {attention->v(), "the values"},
            {attention->out(), "the output"}};
  if (const schema::AttentionGrad *gradient = command.operation_as_AttentionGrad())
    return {{gradient->d_out(), "the gradient of the output"},
            {gradient->dq(), "the gradient of the queries"},
            {gradient->dk(), "the gradient of the keys"},
            {gradient->dv(), "the gradient of the values"}};
  return {};
}

/// What is not finite spreads to other ranks, so findings are ordered as the data flows.
struct Finding {
  /// The micro-batch, the direction, the stage along it, and the command.
  std::array<int64_t, 4> order = {INT64_MAX};
  bool hasLooked = false;
};

} // namespace

std::string findFirstBadTensor(const schema::Artifact &artifact, Device &device, Job &job,
                               const std::function<void()> &takeStep) {
  const schema::Program &program = MeshPoint(artifact, job.rank()).program();
  Finding own;
  std::string sentence;
  device.watch(takeStep, [&](const schema::Invocation &invocation, uint32_t position,
                             const schema::Command &command) {
    const schema::Task &task = *program.tasks()->Get(invocation.index());
    if (flatbuffers::GetStringView(task.parts()).empty())
      return;
    bool isBackward = command.phase() != schema::Phase::Forward;
    int64_t stage = command.second() ? task.second_stage() : task.stage();
    std::array<int64_t, 4> order = {int64_t{invocation.micro_batch()} +
                                        (command.second() ? task.lead() : 0),
                                    isBackward, isBackward ? -stage : stage, position};
    if (order >= own.order)
      return;
    own.hasLooked = true;
    for (const Operand &operand : operandsOf(command, device))
      if (operand.view && !holdsOnlyFinite(device, *operand.view, operand.rows)) {
        own.order = order;
        sentence = fmt::format(
            "The first tensor that is not finite is {} of {}, in micro-batch {}", operand.role,
            artifact.locations()->Get(command.location())->string_view(), order[0] + 1);
        return;
      }
  });

  std::vector<Finding> all = gatherValues(job, own);
  auto first = std::ranges::min_element(all, {}, &Finding::order);
  if (first->order == Finding().order)
    return first->hasLooked ? "No matmul or attention has such a value, so it is the loss itself, "
                              "a vector's gradient or the gradient's norm that overflows"
                            : "";
  if (job.size() > 1)
    sentence += fmt::format(" on rank {}", job.rank());
  return broadcast(job, collect(job, first - all.begin() == job.rank() ? sentence : ""));
}

} // namespace lfc::runtime
