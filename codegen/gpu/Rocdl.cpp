// AMD's route: upstream lowerings to ROCDL, LLVM's back end and lld. Mathematics is expanded first,
// so ROCm's device libraries are not needed.

#include "codegen/ExpandMath.h"
#include "codegen/SharedObject.h"
#include "codegen/gpu/GpuBackends.h"
#include "codegen/gpu/simt/Simt.h"

#include "mlir/Conversion/ArithCommon/AttrToLLVMConverter.h"
#include "mlir/Conversion/GPUToROCDL/GPUToROCDLPass.h"
#include "mlir/Conversion/MathToLLVM/MathToLLVM.h"
#include "mlir/Conversion/ReconcileUnrealizedCasts/ReconcileUnrealizedCasts.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/Intrinsics.h"
#include "llvm/IR/Module.h"
#include "llvm/TargetParser/TargetParser.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

/// LLVM's back end has these, but upstream's lowering would call the device libraries for them.
void callIntrinsics(gpu::GPUModuleOp module) {
  module.getContext()->loadDialect<LLVM::LLVMDialect>();
  module.walk([](Operation *op) {
    if (!isa<math::ExpOp, math::Exp2Op, math::LogOp, math::FloorOp>(op))
      return;
    ImplicitLocOpBuilder b(op->getLoc(), op);
    // The bare instruction, which flushes what is below 2^-126.
    StringRef name = isa<math::Exp2Op>(op) ? "amdgcn.exp2" : op->getName().stripDialect();
    auto call = LLVM::CallIntrinsicOp::create(b, op->getResult(0).getType(),
                                              b.getStringAttr("llvm." + name), op->getOperands());
    call.setFastmathFlags(arith::convertArithFastMathFlagsToLLVM(
        cast<arith::ArithFastMathInterface>(op).getFastMathFlagsAttr().getValue()));
    op->replaceAllUsesWith(call);
    op->erase();
  });
}

/// An MFMA intrinsic takes a, b, c and three zeros. Older ones take their bf16 as integers.
LogicalResult callMfma(simt::MmaOp op, const std::string &name) {
  llvm::LLVMContext context;
  llvm::Intrinsic::ID id = llvm::Intrinsic::lookupIntrinsicID(name);
  if (!name.starts_with("llvm.amdgcn.mfma.f32.") || id == llvm::Intrinsic::not_intrinsic)
    return emitError(op.getLoc()) << "code.mma is " << name << ", and LLVM has no such MFMA "
                                  << "intrinsic; correct it in the target's description";
  bool takesIntegers = llvm::Intrinsic::getType(context, id)->getParamType(0)->isIntOrIntVectorTy();
  ImplicitLocOpBuilder b(op.getLoc(), op);
  auto vectorOf = [&](ValueRange values) -> Value {
    return vector::FromElementsOp::create(b, VectorType::get(values.size(), values[0].getType()),
                                          values);
  };
  auto halvesOf = [&](ValueRange words) -> Value {
    Type half = takesIntegers ? Type(b.getI16Type()) : b.getBF16Type();
    return LLVM::BitcastOp::create(b, VectorType::get(2 * words.size(), half), vectorOf(words));
  };
  Value zero = LLVM::ConstantOp::create(b, b.getI32IntegerAttr(0));
  SmallVector<Value> operands = {halvesOf(op.getA()), halvesOf(op.getB()), vectorOf(op.getC())};
  operands.append(3, zero);
  Value sums =
      LLVM::CallIntrinsicOp::create(b, operands[2].getType(), b.getStringAttr(name), operands)
          .getResult(0);
  for (OpResult sum : op.getResults())
    sum.replaceAllUsesWith(vector::ExtractOp::create(b, sums, sum.getResultNumber()));
  op.erase();
  return success();
}

LogicalResult lowerToRocdl(gpu::GPUModuleOp module, const GpuDescription &gpu) {
  callIntrinsics(module);
  module.walk([](simt::PackOp op) {
    ImplicitLocOpBuilder b(op.getLoc(), op);
    op.replaceAllUsesWith(packWord(b, op.getLow(), op.getHigh()));
    op.erase();
  });
  if (module.walk([&](simt::MmaOp op) { return WalkResult(callMfma(op, gpu.code.mma)); })
          .wasInterrupted())
    return failure();
  if (failed(expandMath(module, RewritePatternSet(module.getContext()))))
    return failure();
  callIntrinsics(module); // the polynomials bring more
  auto passes = PassManager::on<gpu::GPUModuleOp>(module.getContext());
  passes.enableVerifier(false);
  passes.addPass(createCSEPass());
  passes.addPass(createSCFToControlFlowPass());
  passes.addPass(createConvertMathToLLVMPass());
  passes.addPass(createConvertGpuOpsToROCDLOps({.chipset = gpu.chip, .useBarePtrCallConv = true}));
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

FailureOr<Assembly> compileRocdl(gpu::GPUModuleOp module, const Target &target, KernelForm form) {
  Location location = module.getLoc();
  const GpuDescription &gpu = *target.gpu;
  if (llvm::AMDGPU::parseArchAMDGCN(gpu.chip) == llvm::AMDGPU::GK_NONE)
    return emitError(location) << "LLVM knows no AMD chip called " << gpu.chip
                               << "; correct `chip` in the target's description";
  if (failed(lowerToRocdl(module, gpu)))
    return failure();

  return Assembly([=, &gpu]() -> FailureOr<std::string> {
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
  });
}

} // namespace lfc::codegen
