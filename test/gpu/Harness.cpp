#include "test/gpu/HarnessState.h"

#include "codegen/artifact/KernelLibrary.h"
#include "codegen/gpu/GpuBackends.h"
#include "codegen/gpu/attention/NamedSettings.h"
#include "codegen/gpu/plain/PlainKernels.h"
#include "tools/lib/compiler/FindTarget.h"

#include "mlir/AsmParser/AsmParser.h"
#include "mlir/Parser/Parser.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Program.h"

#include <dlfcn.h>
#include <optional>
#include <stdexcept>
#include <thread>

using namespace mlir;
using namespace lfc::codegen;

namespace lfc::test {

using Route = CodeDescription::Route;
using Entry = void (*)(void *const *, int64_t, int64_t);

Kernels::State::State(const Machine &machine)
    : handler(&context, [this](Diagnostic &diagnostic) { messages += diagnostic.str() + "\n"; }) {
  DialectRegistry registry;
  registry.insert<exec::ExecDialect, graph::GraphDialect, func::FuncDialect>();
  registerGpuBackends(registry);
  context.appendDialectRegistry(registry);
  context.loadAllAvailableDialects();
  OpBuilder builder(&context);
  module = gpu::GPUModuleOp::create(builder, builder.getUnknownLoc(), "kernels");

  target = findTarget("emulated:" + (machine.target.empty() ? "generic" : machine.target));
  target.name = machine.target.empty() ? "cuda:" + machine.chip : machine.target;
  if (machine.target.empty())
    target.gpu = {.chip = machine.chip,
                  .warpWidth = machine.warpWidth,
                  .sharedBytes = 28 * 1024L,
                  .multiprocessors = machine.multiprocessors};
}

MemRefType Kernels::State::typeOf(const Tensor &tensor) {
  return MemRefType::get(tensor.shape, parseType(nameOf(tensor.element), &context),
                         StridedLayoutAttr::get(&context, 0, tensor.strides));
}

std::string Kernels::State::checked(FailureOr<std::string> code) const {
  if (failed(code))
    throw std::runtime_error(messages);
  return *code;
}

std::string Kernels::State::compile(Route route, KernelForm form) {
  Target own = target;
  own.gpu->code.route = route;
  return checked(compileThroughLlvm(*module, own, form));
}

Kernels::Kernels(const Machine &machine) : state(std::make_unique<State>(machine)) {}

Kernels::~Kernels() {
  if (state->library)
    dlclose(state->library);
}

void Kernels::add(const std::string &name, int64_t blocks, int64_t threads,
                  const std::string &signature, const std::string &body) {
  std::string text = "gpu.module @parsed { gpu.func @parsed" + signature + " kernel {\n" +
                     "%thread = gpu.thread_id x\n%block = gpu.block_id x\n" +
                     "%threads = arith.constant " + std::to_string(threads) + " : index\n" +
                     "%before = arith.muli %block, %threads : index\n" +
                     "%id = arith.addi %before, %thread : index\n" + body + "\ngpu.return } }";
  auto parsed = parseSourceString<ModuleOp>(text, &state->context);
  if (!parsed)
    throw std::runtime_error("the test's kernel does not parse: " + state->messages);
  auto parsedKernels = *parsed->getOps<gpu::GPUModuleOp>().begin();
  gpu::GPUFuncOp source = *parsedKernels.getOps<gpu::GPUFuncOp>().begin();

  OpBuilder builder(&state->context);
  auto types = llvm::map_to_vector(source.getArgumentTypes(), llvm::CastTo<MemRefType>);
  GpuKernel kernel = createGpuKernel(builder, state->site(name), types, blocks, threads);
  for (BlockArgument array : source.getWorkgroupAttributions())
    kernel.function.addWorkgroupAttribution(array.getType(), array.getLoc());
  IRMapping mapping;
  mapping.map(source.front().getArguments(), kernel.function.front().getArguments());
  for (Operation &op : source.front().without_terminator())
    builder.clone(op, mapping);
  state->kernels.push_back(kernel);
}

void Kernels::addGemm(const Tensor &a, const Tensor &b, const Tensor *bias, const Tensor &c,
                      const GemmOptions &options) {
  state->kernels.push_back(emitGemmKernel(
      state->site("gemm"), {state->typeOf(a), state->typeOf(b), state->typeOf(c),
                            bias ? state->typeOf(*bias) : MemRefType(), options.transposeA,
                            options.transposeB, options.accumulate}));
}

void Kernels::addGroupedGemm(const Tensor &a, const Tensor &b, const Tensor &offsets,
                             const Tensor &c, const GroupedGemmOptions &options) {
  state->kernels.push_back(emitGroupedGemmKernel(
      state->site("grouped"),
      {state->typeOf(a), state->typeOf(b), state->typeOf(c), state->typeOf(offsets),
       options.transposeB, options.sumsRows, options.accumulate}));
}

void Kernels::addDispatch(const Tensor &ids, int64_t groups) {
  state->kernels.push_back(
      emitDispatchKernel(state->site("dispatch"), {state->typeOf(ids), groups}));
}

void Kernels::addAttention(const Tensor &heads) {
  MemRefType type = state->typeOf(heads);
  auto causal = graph::AttentionAttr::get({.scale = Builder(&state->context).getF32FloatAttr(1)});
  AttentionProblem problem{type, type, type, type, 1, maskFunctionOf(causal)};
  state->kernels.push_back(emitAttentionKernel(state->site("attention"), problem));
  llvm::append_range(state->kernels, emitAttentionGradKernels(state->site("backward"),
                                                              {problem, type, type, type, type}));
}

void Kernels::addScatterAdd(const Tensor &rows, const Tensor &ids, const Tensor &table,
                            int64_t skippedId) {
  state->kernels.push_back(
      emitScatterAddKernel(state->site("scatter"), {state->typeOf(rows), state->typeOf(ids),
                                                    state->typeOf(table), skippedId}));
}

void Kernels::addHugeKernels() {
  Builder types(&state->context);
  auto bf16 = [&](ArrayRef<int64_t> shape) { return MemRefType::get(shape, types.getBF16Type()); };
  auto table = MemRefType::get({1 << 21, 4096}, types.getF32Type());
  emitGemmKernel(state->site("gemm"), {bf16({1 << 21, 1024}), bf16({1024, 4096}), table});
  MemRefType q = bf16({64, 32768, 32, 128});
  MemRefType kv = bf16({64, 32768, 8, 128});
  auto windowed = graph::AttentionAttr::get({.scale = types.getF32FloatAttr(1), .window = 4096});
  AttentionProblem attention{q, kv, kv, q, 0.1F, maskFunctionOf(windowed), {}, 0.1F};
  emitAttentionKernel(state->site("attention"), attention);
  emitAttentionGradKernels(state->site("backward"), {attention, q, q, kv, kv});
  attention.spanWords = 2;
  attention.wholeHeads = 64;
  attention.wholeLength = 1 << 20;
  emitAttentionKernel(state->site("block"), attention);
  auto i32 = [&](ArrayRef<int64_t> shape) { return MemRefType::get(shape, types.getI32Type()); };
  emitScatterAddKernel(state->site("scatter"), {bf16({32768, 4096}), i32({32768}), table});
  MemRefType wide = bf16({1 << 20, 8192});
  MemRefType narrow = bf16({1 << 20, 4096});
  MemRefType experts = bf16({256, 8192, 4096});
  emitGroupedGemmKernel(state->site("grouped"), {wide, experts, narrow, i32({257})});
  emitGroupedGemmKernel(
      state->site("transposed"),
      {.a = narrow, .b = experts, .c = wide, .offsets = i32({257}), .transposeB = true});
  emitGroupedGemmKernel(state->site("sums"),
                        {.a = wide,
                         .b = narrow,
                         .c = MemRefType::get(experts.getShape(), types.getF32Type()),
                         .offsets = i32({257}),
                         .sumsRows = true,
                         .accumulate = true});
  emitDispatchKernel(state->site("dispatch"), {i32({16384, 8}), 256});
}

std::string Kernels::source() {
  return state->checked(printGpuSource(*state->module, state->target));
}
std::string Kernels::ptx() { return state->compile(Route::Nvvm, KernelForm::Ptx); }
std::string Kernels::hsaco() { return state->compile(Route::Rocdl, KernelForm::Loadable); }
std::string Kernels::cubin() { return state->compile(Route::Nvvm, KernelForm::Loadable); }

void Kernels::load() {
  if (state->library)
    return;
  state->libraryFile.emplace("so", state->checked(compileEmulated(*state->module, state->target)));
  state->library = dlopen(state->libraryFile->path.c_str(), RTLD_NOW);
  if (!state->library)
    throw std::runtime_error(dlerror());
}

const char *nameOf(Engine engine) {
  return engine == Engine::Emulator   ? "the emulator"
         : engine == Engine::EarlyPtx ? "PTX, with asynchronous work done at once"
                                      : "PTX, with asynchronous work done late";
}

std::vector<Engine> Kernels::engines() const {
  if (state->target.gpu->code.route != Route::Nvvm || cudaToolkit().empty())
    return {Engine::Emulator};
  return {Engine::Emulator, Engine::EarlyPtx, Engine::LatePtx};
}

void Kernels::State::interpret(GpuKernel kernel, const std::vector<void *> &arguments,
                               ptx::Order order) {
  ptx::Launch launch{.blocks = kernel.blocks,
                     .threads = kernel.threads,
                     .dynamicSharedBytes = dynamicSharedBytesOf(kernel.function, *target.gpu),
                     .arguments = arguments,
                     .order = order};
  for (auto [argument, type] : llvm::zip_equal(arguments, kernel.function.getArgumentTypes())) {
    auto memory = cast<MemRefType>(type);
    launch.buffers.emplace_back(static_cast<std::byte *>(argument),
                                memory.getNumElements() * graph::elementBytes(memory));
  }
  for (const TensorMap &map : tensorMapsOf(kernel.function))
    launch.addTensorMap(arguments[map.argument], map.elementBytes,
                        {map.sizes.begin(), map.sizes.end()},
                        {map.strides.begin(), map.strides.end()}, {map.box.begin(), map.box.end()},
                        map.swizzleBytes());

  if (!interpreter)
    interpreter.emplace(compile(Route::Nvvm, KernelForm::Ptx));
  std::string name = kernel.function.getName().str();
  for (const ptx::InstructionCount &count : interpreter->launch(name, launch).instructions)
    if (count.bankConflicts > 0 && count.movesTiles())
      throw ptx::Fault("{}, line {}: {} has {} bank conflicts in {} runs", name, count.line,
                       count.opcode, count.bankConflicts, count.executed);
}

void Kernels::run(const std::string &prefix, const std::vector<void *> &arguments, Engine engine) {
  int launches = 0;
  for (GpuKernel &kernel : state->kernels) {
    std::string name = kernel.function.getName().str();
    if (!name.starts_with(prefix))
      continue;
    if (arguments.size() != kernel.function.getNumArguments())
      throw std::runtime_error(name + " does not take these arguments");
    if (engine == Engine::Emulator) {
      load();
      auto entry = reinterpret_cast<Entry>(dlsym(state->library, name.c_str()));
      if (!entry)
        throw std::runtime_error("there is no entry point " + name);
      std::jthread firstHalf(entry, arguments.data(), 0, kernel.blocks / 2);
      entry(arguments.data(), kernel.blocks / 2, kernel.blocks);
    } else {
      state->interpret(kernel, arguments,
                       engine == Engine::LatePtx ? ptx::Order::Late : ptx::Order::Early);
    }
    ++launches;
  }
  if (launches == 0)
    throw std::runtime_error("no kernel's name starts with " + prefix);
}

int64_t runFusion(const std::string &target, const std::string &text,
                  const std::vector<void *> &arguments) {
  DialectRegistry registry;
  registry.insert<exec::ExecDialect, graph::GraphDialect, func::FuncDialect>();
  registerBackends(registry);
  MLIRContext context(registry, MLIRContext::Threading::DISABLED);
  context.loadAllAvailableDialects();
  auto program = parseSourceString<ModuleOp>(text, &context);
  if (!program)
    throw std::runtime_error("the test's kernel does not parse");

  exec::KernelOp kernel = *program->getOps<exec::KernelOp>().begin();
  Block task;
  auto viewsOf = [&](ArrayAttr types) {
    return llvm::map_to_vector(types.getAsValueRange<TypeAttr>(), [&](Type type) -> Value {
      return task.addArgument(type, kernel.getLoc());
    });
  };
  OpBuilder builder(&context);
  builder.setInsertionPointToEnd(&task);
  auto launch = exec::LaunchOp::create(builder, kernel.getLoc(), kernel.getSymName(),
                                       viewsOf(kernel.getInputs()), viewsOf(kernel.getOutputs()));
  Target found = findTarget(target);
  KernelLibrary library(*program, found);
  library.callFor(launch);
  KernelLibrary::Kernel built = library.getKernels().front();
  FailureOr<std::string> code = std::move(library).compile(KernelForm::Loadable);
  if (failed(code))
    throw std::runtime_error("the test's kernel does not compile");

  TemporaryFile file("so", *code);
  std::unique_ptr<void, int (*)(void *)> opened(dlopen(file.path.c_str(), RTLD_NOW), dlclose);
  if (!opened)
    throw std::runtime_error(dlerror());
  reinterpret_cast<Entry>(dlsym(opened.get(), built.name.c_str()))(arguments.data(), 0, built.grid);
  return built.grid;
}

std::string cudaToolkit() { return cudaToolkitPath(); }

ScopedVariable::ScopedVariable(const char *name, const std::string &value) : name(name) {
  if (const char *old = std::getenv(name))
    before = std::make_unique<std::string>(old);
  setenv(name, value.c_str(), /*overwrite=*/1);
}

ScopedVariable::~ScopedVariable() {
  if (before)
    setenv(name, before->c_str(), /*overwrite=*/1);
  else
    unsetenv(name);
}

TemporaryFile::TemporaryFile(const std::string &suffix, const std::string &contents) {
  int descriptor = -1;
  SmallString<128> created;
  if (auto error = llvm::sys::fs::createTemporaryFile("lfc-test", suffix, descriptor, created))
    throw std::system_error(error);
  path = created.str();
  llvm::raw_fd_ostream(descriptor, /*shouldClose=*/true) << contents;
}

TemporaryFile::~TemporaryFile() { std::ignore = llvm::sys::fs::remove(path); }

int runProgram(const std::vector<std::string> &command) {
  return llvm::sys::ExecuteAndWait(command.front(), llvm::to_vector_of<StringRef>(command));
}

} // namespace lfc::test
