#include "codegen/artifact/KernelLibrary.h"

#include "codegen/artifact/Replacers.h"
#include "codegen/cpu/CpuBackend.h"
#include "codegen/cpu/CpuScan.h"
#include "codegen/fusion/GpuFusion.h"
#include "codegen/gpu/GpuBackends.h"
#include "codegen/gpu/plain/PlainKernels.h"
#include "codegen/gpu/plain/Scan.h"

#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/Verifier.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

/// In the order that the kernel takes them, with null for one that is absent; or none at all, if
/// the command goes to a library.
SmallVector<Value> argumentsOf(Operation *command, const Target &target) {
  using Values = SmallVector<Value>;
  if (isa<exec::GemmOp, exec::GroupedGemmOp, exec::AttentionOp, exec::AttentionGradOp>(command) &&
      !command->getAttr("generated"))
    return {};
  return TypeSwitch<Operation *, Values>(command)
      .Case([](exec::LaunchOp op) {
        Values arguments(op.getInputs());
        for (Value output : op.getOutputs())
          if (!llvm::is_contained(op.getInputs(), output))
            arguments.push_back(output);
        return arguments;
      })
      .Case<exec::ScatterAddOp, exec::ScatterOp, exec::DispatchOp>(
          [](auto op) { return Values(op.getOperands()); })
      .Case<exec::ScanOp, exec::ScanGradOp>([&](auto op) {
        bool ignoresWorkspace =
            target.gpu && op.getWorkspace() && ScanProblem::of(op).plainWorkspaceBytes() == 0;
        return Values(op.getOperands().drop_back(ignoresWorkspace ? 1 : 0));
      })
      .Case([](exec::GroupedGemmOp op) {
        return Values{op.getA(), op.getB(), op.getOffsets(), op.getC()};
      })
      .Case([](exec::GemmOp op) {
        return Values{op.getA(), op.getB(), op.getBias(), op.getAddend(), op.getC()};
      })
      .Case([](exec::AttentionOp op) { return attentionOperandsOf(op); })
      .Case([](exec::AttentionGradOp op) {
        Values arguments = attentionOperandsOf(op);
        arguments.push_back(op.getWorkspace());
        return arguments;
      })
      .Default(Values());
}

/// All that a `Replacer` may go by. Names, types and attributes are uniqued.
std::vector<uintptr_t> replacementKeyOf(Operation *command, ArrayRef<Value> operands) {
  std::vector<uintptr_t> key = {static_cast<uintptr_t>(exec::replacementOf(command))};
  auto note = [&](auto uniqued) {
    key.push_back(reinterpret_cast<uintptr_t>(uniqued.getAsOpaquePointer()));
  };
  command->walk([&](Operation *op) {
    note(op->getName());
    note(op->getPropertiesAsAttribute());
    graph::ExtentAttr extent = graph::extentOf(op);
    key.push_back(extent ? extent.getSize() : 0);
    for (Value operand : op->getOperands())
      key.push_back(llvm::find(operands, operand) - operands.begin());
  });
  auto wrapper = dyn_cast<exec::ReplaceableOp>(command);
  auto places =
      llvm::map_to_vector(operands, [](Value each) { return exec::accessTo(each, true); });
  for (auto [operand, place] : llvm::zip_equal(operands, places)) {
    note(operand.getType());
    const exec::Access *first = llvm::find_if(
        places, [&own = place](const exec::Access &each) { return each.conflictsWith(own); });
    key.push_back(first - places.begin());
    key.push_back(place.begin - first->begin);
    key.push_back(place.begin % 16);
    key.push_back(wrapper && exec::isInternal(wrapper, operand));
  }
  return key;
}

} // namespace

SmallVector<Value> distinctOperandsOf(Operation *command) {
  llvm::SetVector<Value, SmallVector<Value>> operands;
  command->walk([&](Operation *op) { operands.insert_range(op->getOperands()); });
  return operands.takeVector();
}

void registerBackends(DialectRegistry &registry) {
  registerCpuBackend(registry);
  registerGpuBackends(registry);
}

KernelLibrary::KernelLibrary(ModuleOp program, const Target &target)
    : target(target), symbols(program), code(ModuleOp::create(program.getLoc())) {
  program.getContext()
      ->loadDialect<gpu::GPUDialect, memref::MemRefDialect, scf::SCFDialect,
                    vector::VectorDialect>();
  auto builder = OpBuilder::atBlockBegin(code->getBody());
  if (target.gpu)
    gpuCode = gpu::GPUModuleOp::create(builder, program.getLoc(), "kernels");
}

std::optional<KernelLibrary::Call> KernelLibrary::callFor(Operation *command) {
  SmallVector<Value> arguments = argumentsOf(command, target);
  llvm::erase(arguments, nullptr);
  if (arguments.empty())
    return std::nullopt;
  auto [entry, isNew] =
      emitted.try_emplace({command->getPropertiesAsAttribute(),
                           TupleType::get(command->getContext(), command->getOperandTypes())});
  if (isNew) {
    auto first = static_cast<uint32_t>(kernels.size());
    emit(command);
    llvm::append_range(entry->second, llvm::seq<uint32_t>(first, kernels.size()));
  }
  return Call{entry->second, std::move(arguments)};
}

ReplacementRequest KernelLibrary::requestFor(Operation *command) const {
  bool deterministic = symbols.getOp()->hasAttr(exec::deterministicKey);
  return {command, *target.gpu, deterministic, timesReplacements(target, deterministic)};
}

const KernelLibrary::ReplacementKind &KernelLibrary::replacementFor(Operation *command) {
  SmallVector<Value> operands = distinctOperandsOf(command);
  auto [entry, isNew] = replacements.try_emplace(replacementKeyOf(command, operands));
  ReplacementKind &kind = entry->second;
  if (!isNew)
    return kind;
  ReplacementRequest request = requestFor(command);
  kind.number = replacements.size() - 1;
  kind.replacer = bidFor(request).replacer;
  auto wrapper = dyn_cast<exec::ReplaceableOp>(command);
  StringRef stem = wrapper ? wrapper.getKind() : command->getName().stripDialect();
  KernelSite site{gpuCode, command->getLoc(), ("tiled_" + stem + "_" + Twine(kind.number)).str(),
                  *target.gpu};
  // These kernels take most of the time to compile, which threads can then share. A compiler for
  // C++ takes too long to start.
  uint32_t modules = !target.host && hasForm(target, KernelForm::Llvm) ? 7 : 1;
  DenseMap<Operation *, uint32_t> numbers; // tile choices may share a kernel
  for (const TileChoice &choice : kind.replacer->emit(site, request)) {
    Steps &steps = kind.choices.emplace_back();
    for (const auto &[kernel, arguments, takesExtent] : choice) {
      auto [number, isFirst] = numbers.try_emplace(kernel.function, kernels.size());
      Step &step = steps.emplace_back(Step{number->second, {}, takesExtent});
      for (Value argument : arguments)
        if (argument)
          step.arguments.push_back(llvm::find(operands, argument) - operands.begin());
      if (!isFirst)
        continue;
      record(kernel.function, kernel.blocks, kernel.threads);
      kernels.back().replacing = kernel.function;
      kernels.back().module = 1 + kind.number % modules;
    }
  }
  return kind;
}

void KernelLibrary::add(Operation *command) {
  for (Operation *part : exec::partsOf(command))
    callFor(part);
  if (exec::replacementOf(command) != exec::Replacement::None)
    replacementFor(command);
}

void KernelLibrary::record(FunctionOpInterface function, int64_t grid, int64_t block) {
  Kernel kernel{function.getName().str(), grid, block, {}, {}};
  for (Type type : function.getArgumentTypes())
    if (auto memory = dyn_cast<MemRefType>(type))
      kernel.argumentBytes.push_back(memory.getNumElements() * graph::elementBytes(memory));
  kernels.push_back(std::move(kernel));
}

void KernelLibrary::emit(Operation *command) {
  auto launch = dyn_cast<exec::LaunchOp>(command);
  std::string name = launch
                         ? launch.getKernel().str()
                         : (command->getName().stripDialect() + "_" + Twine(kernels.size())).str();
  if (target.gpu)
    return emitForGpu(command, name);
  auto add = [&](CpuKernel kernel) { record(kernel.function, kernel.workItems, 1); };
  TypeSwitch<Operation *>(command)
      .Case([&](exec::LaunchOp) {
        add(emitCpuFusion(*code, symbols.lookup<exec::KernelOp>(name), *target.host));
      })
      .Case([&](exec::ScatterAddOp op) { add(emitCpuScatterAdd(*code, name, op, *target.host)); })
      .Case([&](exec::ScatterOp op) { add(emitCpuScatter(*code, name, op)); })
      .Case([&](exec::DispatchOp op) { add(emitCpuDispatch(*code, name, op)); })
      .Case<exec::ScanOp, exec::ScanGradOp>([&](auto op) {
        llvm::for_each(emitCpuScan(*code, op.getLoc(), name, ScanProblem::of(op), *target.host),
                       add);
      });
}

void KernelLibrary::emitForGpu(Operation *command, const std::string &name) {
  KernelSite site{gpuCode, command->getLoc(), name, *target.gpu};
  auto add = [&](GpuKernel kernel) { record(kernel.function, kernel.blocks, kernel.threads); };
  TypeSwitch<Operation *>(command)
      .Case([&](exec::LaunchOp) { add(emitGpuFusion(site, symbols.lookup<exec::KernelOp>(name))); })
      .Case([&](exec::ScatterAddOp op) {
        add(emitScatterAddKernel(site, {op.getRows().getType(), op.getIds().getType(),
                                        op.getTable().getType(), op.getSkippedId().value_or(-1)}));
      })
      .Case([&](exec::ScatterOp op) {
        add(emitScatterKernel(site, op.getRows().getType(), op.getIds().getType(),
                              op.getTable().getType()));
      })
      .Case([&](exec::DispatchOp op) {
        add(emitDispatchKernel(
            site, {op.getIds().getType(), op.getOffsets().getType().getDimSize(0) - 1}));
      })
      .Case([&](exec::GroupedGemmOp op) {
        add(emitGroupedGemmKernel(site,
                                  {op.getA().getType(), op.getB().getType(), op.getC().getType(),
                                   op.getOffsets().getType(), op.getTransposeB(), op.getSumsRows(),
                                   op.getAccumulate()}));
      })
      .Case([&](exec::GemmOp op) {
        add(emitGemmKernel(site, {op.getA().getType(), op.getB().getType(), op.getC().getType(),
                                  op.getBias() ? op.getBias().getType() : nullptr,
                                  op.getTransposeA(), op.getTransposeB(), op.getAccumulate(),
                                  op.getAddend() ? op.getAddend().getType() : nullptr,
                                  op.getScale().value_or(APFloat(1.0F)).convertToFloat(),
                                  op.getAddendScale().value_or(APFloat(1.0F)).convertToFloat()}));
      })
      .Case([&](exec::AttentionOp op) { add(emitAttentionKernel(site, attentionProblemOf(op))); })
      .Case<exec::ScanOp, exec::ScanGradOp>(
          [&](auto op) { llvm::for_each(emitPlainScan(site, ScanProblem::of(op)), add); })
      .Case([&](exec::AttentionGradOp op) {
        llvm::for_each(emitAttentionGradKernels(site, attentionGradProblemOf(op)), add);
      });
}

bool hasForm(const Target &target, KernelForm form) {
  using Route = CodeDescription::Route;
  Route route = target.host ? Route::None : target.gpu->code.route;
  return form == KernelForm::Llvm     ? !target.gpu || route == Route::Nvvm || route == Route::Rocdl
         : form == KernelForm::Source ? target.gpu.has_value()
                                      : form == KernelForm::Loadable || route == Route::Nvvm;
}

FailureOr<std::string> KernelLibrary::compile(KernelForm form) && {
  if (failed(verify(*code)))
    return failure();
  if (!target.gpu)
    return compileHostLibrary(*code, *target.host, form);
  FailureOr<std::vector<std::string>> codes = compile(gpuCode, form);
  return failed(codes) ? FailureOr<std::string>(failure()) : std::move(codes->front());
}

FailureOr<std::vector<std::string>> KernelLibrary::compileApart() && {
  if (replacements.empty()) {
    FailureOr<std::string> only = std::move(*this).compile(KernelForm::Loadable);
    if (failed(only))
      return failure();
    return std::vector{std::move(*only)};
  }
  if (failed(verify(*code)))
    return failure();
  auto builder = OpBuilder::atBlockEnd(code->getBody());
  SmallVector<gpu::GPUModuleOp> modules = {gpuCode};
  for (const Kernel &kernel : kernels) {
    if (kernel.module == modules.size())
      modules.push_back(gpu::GPUModuleOp::create(builder, code->getLoc(),
                                                 "replacements" + std::to_string(kernel.module)));
    if (Block *body = modules[kernel.module].getBody(); kernel.replacing)
      kernel.replacing->moveBefore(body, body->end());
  }
  return compile(modules, KernelForm::Loadable);
}

FailureOr<std::vector<std::string>> KernelLibrary::compile(ArrayRef<gpu::GPUModuleOp> modules,
                                                           KernelForm form) const {
  bool isEmulated = form != KernelForm::Source && target.isEmulated();
  if (!isEmulated && form != KernelForm::Source && hasForm(target, KernelForm::Llvm))
    return compileThroughLlvm(modules, target, form);
  std::vector<std::string> codes;
  for (gpu::GPUModuleOp module : modules) {
    FailureOr<std::string> own = (isEmulated ? compileEmulated : printGpuSource)(module, target);
    if (failed(own))
      return failure();
    codes.push_back(std::move(*own));
  }
  return codes;
}

} // namespace lfc::codegen
