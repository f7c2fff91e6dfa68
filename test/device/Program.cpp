#include "test/device/Program.h"

#include "runtime/support/Error.h"
#include "test/device/Bf16.h"
#include "tools/lib/compiler/targets/Descriptions.h"

#include <gtest/gtest.h>
#include <sys/utsname.h>

#include <fstream>
#include <numeric>

namespace lfc::test {
namespace {

int64_t indexOf(const schema::ViewT &view, int64_t element) {
  int64_t index = 0;
  for (size_t axis = view.shape.size(); axis-- > 0; element /= view.shape[axis])
    index += element % view.shape[axis] * view.strides[axis];
  return index;
}

} // namespace

int64_t elementCount(const schema::ViewT &view) {
  return std::accumulate(view.shape.begin(), view.shape.end(), int64_t{1}, std::multiplies());
}

float get(const Memory &memory, const schema::ViewT &view, int64_t element) {
  return readElement(&memory[view.offset], indexOf(view, element), view.type == ElementType::BF16);
}

void set(Memory &memory, const schema::ViewT &view, int64_t element, float value) {
  writeElement(&memory[view.offset], indexOf(view, element), view.type == ElementType::BF16, value);
}

Program::Program(int64_t padding) : padding(padding) {
  utsname system = {};
  uname(&system);
  artifact.target = std::make_unique<schema::TargetT>();
  artifact.target->name = "cpu:test";
  artifact.target->architecture = system.machine;
  artifact.optimizer = std::make_unique<schema::OptimizerT>();
  artifact.model = std::make_unique<schema::ModelT>();
  artifact.batching = std::make_unique<schema::BatchingT>();
  artifact.input_block = std::make_unique<schema::Range>();
  artifact.locations = {"model.layers.3.mlp"};
  artifact.mesh.push_back(std::make_unique<schema::MeshAxisT>(schema::MeshAxisT{{}, "pp", 1}));
  artifact.programs.push_back(std::make_unique<schema::ProgramT>());
  artifact.programs[0]->tasks.push_back(std::make_unique<schema::TaskT>());
  artifact.programs[0]->tasks[0]->name = "step";
}

void Program::followExtent(uint32_t size) {
  artifact.programs[0]->tasks[0]->commands.back()->extent =
      static_cast<int32_t>(artifact.extents.size());
  artifact.extents.push_back(
      std::make_unique<schema::ExtentT>(schema::ExtentT{{}, "tokens", size}));
}

void Program::aimAt(const std::string &target) {
  *artifact.target = {};
  artifact.target->name = target;
  artifact.target->device = schema::DeviceKind::Gpu;
  codegen::GpuDescription gpu = *targets::findGpu(target).value().gpu;
  for (const auto &[key, values] : gpu.settings)
    artifact.target->settings.push_back(
        std::make_unique<schema::SettingT>(schema::SettingT{{}, key, values}));
}

schema::Range Program::reserve(uint64_t bytes) {
  uint64_t offset = memory.size();
  // Every gap holds NaN, which spoils any result that reads it.
  memory.resize((offset + bytes + 256) / 256 * 256, std::byte{0xff});
  return {offset, bytes};
}

std::unique_ptr<schema::ViewT> Program::addTensor(ElementType type, std::vector<int64_t> shape,
                                                  int64_t rowPadding) {
  auto view = std::make_unique<schema::ViewT>();
  view->type = type;
  view->shape = std::move(shape);
  int64_t stride = 1;
  for (size_t axis = view->shape.size(); axis-- > 0; rowPadding = 0) {
    view->strides.insert(view->strides.begin(), stride);
    stride *= view->shape[axis] + rowPadding;
  }
  view->offset = reserve(stride * (type == ElementType::BF16 ? 2 : 4)).offset();
  std::uniform_real_distribution<float> uniform(-2, 2);
  for (int64_t element = 0, count = elementCount(*view); element < count; ++element)
    set(memory, *view, element, uniform(random));
  return view;
}

template <typename Operation>
Operation &Program::add(Operation operation) {
  auto &command =
      artifact.programs[0]->tasks[0]->commands.emplace_back(std::make_unique<schema::CommandT>());
  command->operation.Set(std::move(operation));
  return *static_cast<Operation *>(command->operation.value);
}

schema::GemmT &Program::addGemm(const GemmCase &shape) {
  auto matrices = [&](ElementType type, std::vector<int64_t> sizes, bool transposed, int64_t gap) {
    if (transposed)
      std::swap(sizes[0], sizes[1]);
    if (shape.batch > 0)
      sizes.insert(sizes.begin(), shape.batch);
    return addTensor(type, sizes, gap);
  };
  schema::GemmT gemm;
  gemm.a = matrices(shape.input, {shape.m, shape.k}, shape.transposeA, padding);
  gemm.b = matrices(shape.input, {shape.k, shape.n}, shape.transposeB, padding);
  gemm.c = matrices(shape.output, {shape.m, shape.n}, false, 2 * padding);
  if (shape.addendScale != 0)
    gemm.addend = matrices(shape.output, {shape.m, shape.n}, false, padding);
  gemm.scale = shape.scale;
  gemm.addend_scale = shape.addendScale;
  if (shape.bias)
    gemm.bias = addTensor(shape.output, {shape.n}, 0);
  gemm.transpose_a = shape.transposeA;
  gemm.transpose_b = shape.transposeB;
  gemm.accumulate = shape.accumulate;
  return add(std::move(gemm));
}

schema::GroupedGemmT &Program::addGroupedGemm(const GroupedGemmCase &shape) {
  int64_t groups = std::ssize(shape.offsets) - 1;
  std::vector<int64_t> tall = {shape.rows, shape.n}, stack = {groups, shape.width, shape.n};
  if (shape.transposeB)
    std::swap(stack[1], stack[2]);
  schema::GroupedGemmT gemm;
  gemm.a = addTensor(shape.input, {shape.rows, shape.width}, 0);
  gemm.b = addTensor(shape.input, shape.sumsRows ? tall : stack, 0);
  gemm.c = addTensor(shape.output, shape.sumsRows ? stack : tall, 0);
  gemm.offsets = std::make_unique<schema::Range>(reserve(shape.offsets.size() * sizeof(int32_t)));
  std::memcpy(&memory[gemm.offsets->offset()], shape.offsets.data(), gemm.offsets->bytes());
  gemm.transpose_b = shape.transposeB;
  gemm.sums_rows = shape.sumsRows;
  gemm.accumulate = shape.accumulate;
  return add(std::move(gemm));
}

schema::AttentionGradT &Program::addAttention(const AttentionCase &shape) {
  // No two tensors in a row have the same strides.
  auto tensor = [&, made = 0](int64_t heads, int64_t size) mutable {
    return addTensor(shape.type, {shape.batch, shape.sequence, heads, size}, made++ % 3 * padding);
  };
  schema::AttentionT forward;
  forward.q = tensor(shape.heads, shape.size);
  forward.k = tensor(shape.kvHeads, shape.size);
  forward.v = tensor(shape.kvHeads, shape.valueSize);
  forward.out = tensor(shape.heads, shape.valueSize);
  forward.lse = addTensor(ElementType::F32, {shape.batch, shape.heads, shape.sequence}, 0);
  forward.scale = 1 / std::sqrt(static_cast<float>(shape.size));
  forward.causal = shape.causal;
  forward.window = shape.window;
  forward.dropout = shape.dropout;
  if (shape.dropout != 0) {
    schema::RandomState state(0x299f31d0a4093822, 7, shape.firstRow, 1234, 0);
    forward.random = std::make_unique<schema::Range>(reserve(sizeof state));
    std::memcpy(&memory[forward.random->offset()], &state, sizeof state);
  }
  schema::AttentionGradT gradient;
  gradient.forward = std::make_unique<schema::AttentionT>(add(std::move(forward)));
  gradient.d_out = tensor(shape.heads, shape.valueSize);
  gradient.dq = tensor(shape.heads, shape.size);
  gradient.dk = tensor(shape.kvHeads, shape.size);
  gradient.dv = tensor(shape.kvHeads, shape.valueSize);
  return add(std::move(gradient));
}

std::pair<schema::ViewT, schema::ViewT> Program::addSine(int64_t items) {
  std::ifstream file(TEST_KERNELS, std::ios::binary);
  auto &module = artifact.modules.emplace_back(std::make_unique<schema::ModuleT>());
  module->code.assign(std::istreambuf_iterator<char>(file), {});
  auto &kernel = artifact.kernels.emplace_back(std::make_unique<schema::KernelT>());
  kernel->name = "addSine";
  kernel->module_ = artifact.modules.size() - 1;
  kernel->grid = items;
  kernel->block = 1;
  kernel->argument_bytes.assign(2, items * sizeof(float));
  auto x = addTensor(ElementType::F32, {items}, 0), y = addTensor(ElementType::F32, {items}, 0);
  schema::LaunchT launch;
  launch.kernel = artifact.kernels.size() - 1;
  launch.arguments = {x->offset, y->offset};
  add(std::move(launch));
  return {*x, *y};
}

schema::ReplacementT &Program::addReplacement(const std::vector<std::string> &kernels,
                                              bool preferred) {
  schema::CommandT &command = *artifact.programs[0]->tasks[0]->commands.back();
  const schema::LaunchT &launch = *command.operation.AsLaunch();
  schema::KernelT kernel = *artifact.kernels[launch.kernel];
  artifact.modules.push_back(std::make_unique<schema::ModuleT>(*artifact.modules[kernel.module_]));
  artifact.modules.back()->optional = true;
  kernel.module_ = artifact.modules.size() - 1;

  command.replacement = std::make_unique<schema::ReplacementT>();
  schema::ReplacementT &replacement = *command.replacement;
  replacement.commands = 1;
  replacement.kind = replacement.family = launch.kernel;
  replacement.preferred = preferred;
  replacement.name = "sine";
  for (const std::string &name : kernels) {
    kernel.name = name;
    auto &choice = replacement.choices.emplace_back(std::make_unique<schema::LaunchesT>());
    choice->launches.push_back(std::make_unique<schema::LaunchT>(launch));
    choice->launches.back()->kernel = artifact.kernels.size();
    artifact.kernels.push_back(std::make_unique<schema::KernelT>(kernel));
  }
  replacement.trial = std::make_unique<schema::TrialT>();
  replacement.trial->tolerance = 0x1p-6F;
  for (uint64_t offset : launch.arguments) {
    auto &operand = replacement.trial->operands.emplace_back(std::make_unique<schema::OperandT>());
    operand->view = std::make_unique<schema::ViewT>(
        schema::ViewT{{}, offset, ElementType::F32, {static_cast<int64_t>(kernel.grid)}, {1}});
    operand->low = -1;
    operand->high = 1;
  }
  replacement.trial->operands.back()->effect = schema::Effect::Result;
  return replacement;
}

const schema::Artifact &Program::pack() {
  artifact.programs[0]->arena_bytes =
      std::max<uint64_t>(artifact.programs[0]->arena_bytes, memory.size());
  builder.Clear();
  builder.Finish(schema::Artifact::Pack(builder, &artifact));
  return *schema::GetArtifact(builder.GetBufferPointer());
}

Memory Program::run(runtime::Device &device) const {
  Memory result(memory.size());
  device.upload(0, memory);
  device.invoke({});
  device.download(0, result);
  return result;
}

void expectMatch(Memory found, const Memory &expected,
                 const std::vector<const schema::ViewT *> &outputs, double tolerance) {
  for (const schema::ViewT *output : outputs) {
    double largest = 1, worst = 0;
    for (int64_t element = 0, count = elementCount(*output); element < count; ++element) {
      float wanted = get(expected, *output, element);
      double error = std::abs(get(found, *output, element) - wanted);
      worst = std::isnan(error) ? INFINITY : std::max(worst, error);
      largest = std::max<double>(largest, std::abs(wanted));
      set(found, *output, element, wanted);
    }
    EXPECT_LE(worst, tolerance * largest) << "in the tensor at " << output->offset;
  }
  EXPECT_TRUE(found == expected) << "bytes outside the outputs changed";
}

std::string refusal(const schema::Artifact &artifact) {
  try {
    runtime::openDevice(artifact, runtime::soleJob());
  } catch (const InputError &error) {
    return error.what();
  }
  return "accepted";
}

} // namespace lfc::test
