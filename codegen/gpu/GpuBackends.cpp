#include "codegen/gpu/GpuBackends.h"

#include "codegen/gpu/GpuKernel.h"
#include "codegen/gpu/simt/Simt.h"

#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/MathToLLVM/MathToLLVM.h"
#include "mlir/Conversion/MemRefToLLVM/MemRefToLLVM.h"
#include "mlir/Conversion/UBToLLVM/UBToLLVM.h"
#include "mlir/Conversion/VectorToLLVM/ConvertVectorToLLVM.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/Threading.h"
#include "mlir/Target/LLVM/NVVM/Target.h"
#include "mlir/Target/LLVMIR/Dialect/GPU/GPUToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/ROCDL/ROCDLToLLVMIRTranslation.h"

using namespace mlir;

namespace lfc::codegen {

void registerGpuBackends(DialectRegistry &registry) {
  registry.insert<arith::ArithDialect, gpu::GPUDialect, math::MathDialect, memref::MemRefDialect,
                  scf::SCFDialect, simt::SimtDialect, vector::VectorDialect>();
  arith::registerConvertArithToLLVMInterface(registry);
  cf::registerConvertControlFlowToLLVMInterface(registry);
  registerConvertMathToLLVMInterface(registry);
  registerConvertMemRefToLLVMInterface(registry);
  ub::registerConvertUBToLLVMInterface(registry);
  vector::registerConvertVectorToLLVMInterface(registry);
  NVVM::registerNVVMTargetInterfaceExternalModels(registry);
  registerGPUDialectTranslation(registry);
  registerLLVMDialectTranslation(registry);
  registerNVVMDialectTranslation(registry);
  registerROCDLDialectTranslation(registry);
}

Value packWord(ImplicitLocOpBuilder &b, Value low, Value high) {
  Value pair = vector::FromElementsOp::create(b, VectorType::get(2, low.getType()), {low, high});
  return LLVM::BitcastOp::create(b, b.getI32Type(), pair);
}

FailureOr<std::vector<std::string>> compileThroughLlvm(ArrayRef<gpu::GPUModuleOp> modules,
                                                       const Target &target, KernelForm form) {
  std::vector<OwningOpRef<ModuleOp>> copies;
  std::vector<Assembly> assemblies;
  for (gpu::GPUModuleOp module : modules) {
    if (failed(verifyGpuKernels(module, *target.gpu)))
      return failure();
    // A lowering looks for a data layout in an enclosing module, which the caller need not have.
    gpu::GPUModuleOp copy = module.clone();
    copies.emplace_back(ModuleOp::create(module.getLoc()))->push_back(copy);
    IntegerAttr alignment = Builder(copy.getContext()).getI64IntegerAttr(arrayAlignment);
    for (auto kernel : copy.getOps<gpu::GPUFuncOp>())
      for (unsigned index = 0; index < kernel.getNumWorkgroupAttributions(); ++index)
        kernel.setWorkgroupAttributionAttr(index, "llvm.align", alignment);
    copy.walk([&](memref::AllocaOp array) { array.setAlignmentAttr(alignment); });
    bool isNvvm = target.gpu->code.route == CodeDescription::Route::Nvvm;
    FailureOr<Assembly> rest = (isNvvm ? compileNvvm : compileRocdl)(copy, target, form);
    if (failed(rest))
      return failure();
    assemblies.push_back(std::move(*rest));
  }

  std::vector<std::string> codes(modules.size());
  auto assemble = [&](size_t index) {
    FailureOr<std::string> code = assemblies[index]();
    codes[index] = code.value_or("");
    return LogicalResult(code);
  };
  if (failed(failableParallelForEachN(copies.front()->getContext(), 0, codes.size(), assemble)))
    return failure();
  return codes;
}

} // namespace lfc::codegen
