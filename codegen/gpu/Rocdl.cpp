// AMD's route: upstream lowerings to ROCDL, LLVM's back end and lld. Mathematics is expanded first,
// so ROCm's device libraries are not needed.

#include "codegen/ExpandMath.h"
#include "codegen/SharedObject.h"
#include "codegen/gpu/GpuBackends.h"

#include "mlir/Conversion/ArithCommon/AttrToLLVMConverter.h"
#include "mlir/Conversion/GPUToROCDL/GPUToROCDLPass.h"
#include "mlir/Conversion/MathToLLVM/MathToLLVM.h"
#include "mlir/Conversion/ReconcileUnrealizedCasts/ReconcileUnrealizedCasts.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/Module.h"
#include "llvm/TargetParser/TargetParser.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

/// LLVM's back end has these, but upstream's lowering would call the device libraries for them.
void callIntrinsics(gpu::GPUModuleOp module) {
  module.getContext()->loadDialect<LLVM::LLVMDialect>();
  module.walk([](Operation *op) {
    if (!isa<math::ExpOp, math::LogOp, math::FloorOp>(op))
      return;
    ImplicitLocOpBuilder b(op->getLoc(), op);
    auto call = LLVM::CallIntrinsicOp::create(
        b, op->getResult(0).getType(), b.getStringAttr("llvm." + op->getName().stripDialect()),
        op->getOperands());
    call.setFastmathFlags(arith::convertArithFastMathFlagsToLLVM(
        cast<arith::ArithFastMathInterface>(op).getFastMathFlagsAttr().getValue()));
    op->replaceAllUsesWith(call);
    op->erase();
  });
}

LogicalResult lowerToRocdl(gpu::GPUModuleOp module, const std::string &chip) {
  callIntrinsics(module);
  if (failed(expandMath(module, RewritePatternSet(module.getContext()))))
    return failure();
  callIntrinsics(module); // the polynomials bring more
  auto passes = PassManager::on<gpu::GPUModuleOp>(module.getContext());
  passes.enableVerifier(false);
  passes.addPass(createCSEPass());
  passes.addPass(createSCFToControlFlowPass());
  passes.addPass(createConvertMathToLLVMPass());
  passes.addPass(createConvertGpuOpsToROCDLOps({.chipset = chip, .useBarePtrCallConv = true}));
  passes.addPass(createReconcileUnrealizedCastsPass());
  passes.addPass(createStripDebugInfoPass());
  return passes.run(module);
}

/// The back end takes a thread's arrays only in the private address space.
void makeArraysPrivate(llvm::Function &kernel) {
  constexpr unsigned privateSpace = 5;
  for (llvm::Instruction &instruction : llvm::make_early_inc_range(llvm::instructions(kernel))) {
    auto *array = dyn_cast<llvm::AllocaInst>(&instruction);
    if (!array || array->getAddressSpace() == privateSpace)
      continue;
    llvm::IRBuilder<> b(&kernel.front(), kernel.front().begin());
    llvm::AllocaInst *own =
        b.CreateAlloca(array->getAllocatedType(), privateSpace, array->getArraySize());
    own->setAlignment(array->getAlign());
    array->replaceAllUsesWith(b.CreateAddrSpaceCast(own, array->getType()));
    array->eraseFromParent();
  }
}

} // namespace

FailureOr<std::string> compileRocdl(gpu::GPUModuleOp module, const Target &target,
                                    KernelForm form) {
  Location location = module.getLoc();
  const GpuDescription &gpu = *target.gpu;
  if (llvm::AMDGPU::parseArchAMDGCN(gpu.chip) == llvm::AMDGPU::GK_NONE)
    return emitError(location) << "LLVM knows no AMD chip called " << gpu.chip
                               << "; correct `chip` in the target's description";
  if (failed(lowerToRocdl(module, gpu.chip)))
    return failure();

  llvm::LLVMContext context;
  std::unique_ptr<llvm::Module> code = translateModuleToLLVMIR(module, context);
  if (!code)
    return failure();
  llvm::for_each(*code, makeArraysPrivate);
  // The version that ROCm 6 and 7 both load.
  code->addModuleFlag(llvm::Module::Error, "amdhsa_code_object_version", 500);
  llvm::Expected<std::string> linked = buildSharedObject(
      *code, {"amdgcn-amd-amdhsa", gpu.chip, gpu.code.features, /*isGpu=*/true}, form);
  if (!linked)
    return emitError(location) << "the kernels did not compile for " << gpu.chip << ": "
                               << toString(linked.takeError());
  return std::move(*linked);
}

} // namespace lfc::codegen
