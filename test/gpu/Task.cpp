#include "test/gpu/Task.h"

#include "codegen/artifact/AssignLibraries.h"
#include "codegen/fusion/GpuFusion.h"
#include "codegen/tiles/matmul/Matmul.h"
#include "passes/Passes.h"
#include "test/gpu/HarnessState.h"

#include "mlir/Parser/Parser.h"
#include "mlir/Pass/PassManager.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace lfc::codegen;

namespace lfc::test {

struct Task::State {
  struct Declared {
    size_t bytes() const { return tensor->strides[0] * tensor->shape[0] * elementBytes; }

    Tensor *tensor;
    size_t elementBytes, offset;
    Value base;
  };
  struct Launch {
    KernelCall call;
    /// Null unless the call takes it.
    graph::ExtentAttr extent;
  };

  explicit State(const std::string &chip) : kernels({.target = chip}), harness(*kernels.state) {}

  void require(bool holds) const {
    if (!holds)
      throw std::runtime_error("the task does not compile: " + harness.messages);
  }

  void lower() {
    module = parseSourceString<ModuleOp>(
        declarations + "func.func @task() {\n" + views + commands + "return\n}", &harness.context);
    require(static_cast<bool>(module));
    auto *next = declared.begin();
    for (Operation &op : task().front())
      if (isa<exec::AllocOp, exec::AddressOp>(op))
        next++->base = op.getResult(0);

    PassManager manager(&harness.context);
    manager.addPass(passes::createFuseMatmuls());
    manager.addPass(createAssignLibraries(
        [&](const std::string &) -> llvm::Expected<Target> { return harness.target; }, false,
        "own"));
    require(succeeded(manager.run(*module)));
  }

  func::FuncOp task() { return *module->getOps<func::FuncOp>().begin(); }

  void emit(std::vector<Launch> &launches, Operation *command) {
    KernelSite site = harness.site("kernel" + std::to_string(fused.size() + apart.size()));
    if (auto launch = dyn_cast<exec::LaunchOp>(command)) {
      llvm::SetVector<Value> views(llvm::from_range, launch.getOperands());
      GpuKernel kernel =
          emitGpuFusion(site, module->lookupSymbol<exec::KernelOp>(launch.getKernel()));
      launches.push_back({{kernel, llvm::to_vector(views)}, nullptr});
      return;
    }
    SmallVector<TileChoice, 1> choices = emitMatmul(site, {command, site.gpu});
    for (const KernelCall &call : choices.front())
      launches.push_back({call, call.takesExtent ? graph::extentOf(command) : nullptr});
  }

  void compile() {
    lower();
    for (Operation *command : exec::commandsOf(task())) {
      emit(fused, command);
      if (isa<exec::ReplaceableOp>(command))
        for (Operation *part : exec::partsOf(command))
          emit(apart, part);
    }
  }

  /// Memory starts as NaNs.
  char *addressOf(Value operand) {
    exec::Access access = exec::accessTo(operand, false);
    std::string &bytes = memory[access.base];
    bytes.resize(graph::typeOf(access.base).getNumElements() + spareBytes, '\xFF');
    return bytes.data() + access.begin;
  }

  /// So that a string keeps its bytes on the heap, where they are aligned.
  static constexpr int64_t spareBytes = 64;

  Kernels kernels;
  Kernels::State &harness;
  std::string declarations, views, commands;
  SmallVector<Declared> declared;
  llvm::StringMap<int32_t> extents;
  OwningOpRef<ModuleOp> module;
  std::vector<Launch> fused, apart;
  DenseMap<Value, std::string> memory;
};

Task::Task(const std::string &chip, int64_t multiprocessors)
    : state(std::make_unique<State>(chip)) {
  state->harness.target.gpu->multiprocessors = multiprocessors;
}

Task::~Task() = default;

void Task::declare(const std::string &name, Tensor &tensor, Placement placement) {
  size_t elementBytes = bytesOf(tensor.element);
  const State::Declared &own = state->declared.emplace_back(
      State::Declared{&tensor, elementBytes, placement.skippedElements * elementBytes, nullptr});
  size_t bytes = own.offset + own.bytes();

  std::string type =
      llvm::formatv("{0:$[x]}x{1}", llvm::iterator_range(tensor.shape), nameOf(tensor.element));
  if (own.bytes() != tensor.size * elementBytes)
    type += llvm::formatv(", strided<[{0}]>", llvm::iterator_range(tensor.strides));
  state->declarations += llvm::formatv("!{0} = memref<{1}>\n", name, type);
  if (!placement.isTemporary)
    state->declarations += llvm::formatv("exec.buffer @{0} other {1}\n", name, bytes);
  state->views += llvm::formatv(
      "%{0}_bytes = {1} : memref<{2}xi8>\n%{0} = exec.view %{0}_bytes[{3}] : memref<{2}xi8> -> "
      "!{0}\n",
      name, placement.isTemporary ? "exec.alloc activations" : "exec.address @" + name, bytes,
      own.offset);
}

void Task::addKernels(const std::string &text) { state->declarations += text + "\n"; }
void Task::addCommands(const std::string &text) { state->commands += text + "\n"; }
void Task::setExtent(const std::string &name, int32_t filled) { state->extents[name] = filled; }
std::vector<Engine> Task::engines() const { return state->kernels.engines(); }

size_t Task::run(Engine engine, bool fused) {
  if (!state->module)
    state->compile();
  state->memory.clear();
  for (const State::Declared &own : state->declared)
    std::memcpy(state->addressOf(own.base) + own.offset, own.tensor->data(), own.bytes());
  const std::vector<State::Launch> &launches = fused ? state->fused : state->apart;
  for (const auto &[call, extent] : launches) {
    std::vector<void *> arguments;
    for (Value operand : call.arguments)
      arguments.push_back(state->addressOf(operand));
    if (extent)
      arguments.push_back(&state->extents[extent.getName().getValue()]);
    state->harness.kernels = {call.kernel};
    state->kernels.run("kernel", arguments, engine);
  }
  for (const State::Declared &own : state->declared)
    std::memcpy(own.tensor->data(), state->addressOf(own.base) + own.offset, own.bytes());
  return launches.size();
}

} // namespace lfc::test
