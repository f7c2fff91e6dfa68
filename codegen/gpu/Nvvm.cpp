// NVIDIA's route: upstream lowerings to NVVM, libdevice for mathematics, and ptxas.

#include "codegen/gpu/GpuBackends.h"
#include "codegen/gpu/GpuKernel.h"
#include "codegen/gpu/simt/Simt.h"

#include "mlir/Conversion/GPUToNVVM/GPUToNVVMPass.h"
#include "mlir/Conversion/ReconcileUnrealizedCasts/ReconcileUnrealizedCasts.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/Bitcode/BitcodeReader.h"
#include "llvm/IR/Module.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/ScopedPrinter.h"

#include <cstdlib>
#include <numbers>

using namespace mlir;

namespace lfc::codegen {
namespace {

/// Without libdevice the PTX would still come out, calling functions that do not exist.
LogicalResult checkToolkit(Location location, const Target &target, const std::string &toolkit) {
  StringRef wayOut = "; set CUDA_HOME to a toolkit's folder, or use the target emulated:";
  if (toolkit.empty())
    return emitError(location) << "the target " << target.name
                               << " needs the CUDA toolkit, and this build found none" << wayOut
                               << target.name;
  for (StringRef file : {"bin/ptxas", "nvvm/libdevice/libdevice.10.bc"})
    if (!llvm::sys::fs::exists(toolkit + "/" + file))
      return emitError(location) << "the target " << target.name << " needs the CUDA toolkit, and "
                                 << toolkit << " has no " << file << wayOut << target.name;
  return success();
}

/// Replaces a vector's rounding. `roundPair` gives an integer that holds both of its results.
void roundByPairs(arith::TruncFOp op,
                  function_ref<Value(ImplicitLocOpBuilder &, Value high, Value low)> roundPair) {
  auto type = cast<VectorType>(op.getType());
  ImplicitLocOpBuilder b(op.getLoc(), op);
  SmallVector<Value> pairs;
  for (int64_t lane = 0; lane < type.getNumElements(); lane += 2) {
    Value low = vector::ExtractOp::create(b, op.getIn(), lane);
    Value high = vector::ExtractOp::create(b, op.getIn(), lane + 1);
    pairs.push_back(roundPair(b, high, low));
  }
  Value all = vector::FromElementsOp::create(
      b, VectorType::get(std::ssize(pairs), pairs.front().getType()), pairs);
  op.getResult().replaceAllUsesWith(vector::BitCastOp::create(b, type, all));
  op.erase();
}

/// Upstream has no lowering of a rounding to FP8.
void convertPairsToFp8(gpu::GPUModuleOp module) {
  module.getContext()->loadDialect<NVVM::NVVMDialect>();
  module.walk([](arith::TruncFOp op) {
    auto type = dyn_cast<VectorType>(op.getType());
    if (!type || !isa<Float8E4M3FNType>(type.getElementType()))
      return;
    roundByPairs(op, [&](ImplicitLocOpBuilder &b, Value high, Value low) -> Value {
      return NVVM::ConvertF32x2ToF8x2Op::create(
          b, b.getI16Type(), high, low, NVVM::FPRoundingMode::RN, NVVM::SaturationMode::SATFINITE,
          /*relu=*/false, type.getElementType());
    });
  });
}

/// Nor has it one of the way back, which goes by pairs of f16. Those hold every FP8 number.
void convertPairsFromFp8(gpu::GPUModuleOp module) {
  module.walk([](arith::ExtFOp op) {
    auto type = dyn_cast<VectorType>(op.getIn().getType());
    if (!type || !isa<Float8E4M3FNType>(type.getElementType()))
      return;
    ImplicitLocOpBuilder b(op.getLoc(), op);
    Value bytes = vector::BitCastOp::create(b, type.clone(b.getI8Type()), op.getIn());
    SmallVector<Value> halves;
    for (int64_t lane = 0; lane < type.getNumElements(); lane += 2) {
      Value pair = vector::ShuffleOp::create(b, bytes, bytes, ArrayRef<int64_t>{lane, lane + 1});
      pair = NVVM::ConvertF8x2ToF16x2Op::create(b, VectorType::get(2, b.getF16Type()), pair,
                                                /*relu=*/false, type.getElementType());
      for (int64_t half : {0, 1})
        halves.push_back(vector::ExtractOp::create(b, pair, half));
    }
    op.getInMutable().set(vector::FromElementsOp::create(b, type.clone(b.getF16Type()), halves));
  });
}

Value assembleValue(ImplicitLocOpBuilder &b, Type type, ValueRange operands, StringRef text,
                    StringRef constraints) {
  return LLVM::InlineAsmOp::create(b, type, operands, text, constraints,
                                   /*has_side_effects=*/false, /*is_align_stack=*/false,
                                   LLVM::tailcallkind::TailCallKind::None, nullptr, nullptr)
      .getRes();
}

/// LLVM rounds lane by lane what it then widens again, in the slow unit that has the exponential.
void convertPairsToBf16(gpu::GPUModuleOp module) {
  module.walk([](arith::TruncFOp op) {
    auto type = dyn_cast<VectorType>(op.getType());
    if (!type || !type.getElementType().isBF16() || type.getNumElements() % 2 != 0)
      return;
    roundByPairs(op, [](ImplicitLocOpBuilder &b, Value high, Value low) {
      return assembleValue(b, b.getI32Type(), {high, low}, "cvt.rn.bf16x2.f32 $0, $1, $2;",
                           "=r,f,f");
    });
  });
}

/// Of one lane. Subnormal numbers are flushed, which libdevice takes several instructions to avoid.
Value approximate(ImplicitLocOpBuilder &b, Operation *op, ValueRange lanes) {
  auto apply = [&](StringRef instruction, Value x) {
    return assembleValue(b, x.getType(), x, (instruction + ".f32 $0, $1;").str(), "=f,f");
  };
  auto times = [&](Value x, Value y) -> Value {
    return arith::MulFOp::create(b, x, y, arith::FastMathFlags::contract);
  };
  if (isa<arith::DivFOp>(op))
    return times(lanes[0], apply("rcp.approx.ftz", lanes[1]));
  if (isa<math::TanhOp>(op))
    return apply("tanh.approx", lanes[0]);
  Value exponent = lanes[0];
  if (isa<math::ExpOp>(op))
    exponent = times(exponent,
                     arith::ConstantOp::create(b, b.getF32FloatAttr(std::numbers::log2e_v<float>)));
  return apply("ex2.approx.ftz", exponent);
}

void useApproximations(gpu::GPUModuleOp module) {
  module.walk([](arith::ArithFastMathInterface op) {
    if (!isa<math::ExpOp, math::Exp2Op, math::TanhOp, arith::DivFOp>(op) ||
        !getElementTypeOrSelf(op->getResult(0)).isF32() ||
        !bitEnumContainsAll(op.getFastMathFlagsAttr().getValue(), arith::FastMathFlags::afn))
      return;
    ImplicitLocOpBuilder b(op.getLoc(), op);
    Value result;
    if (auto type = dyn_cast<VectorType>(op->getResult(0).getType())) {
      auto lanes = llvm::map_to_vector(llvm::seq(type.getNumElements()), [&](int64_t lane) {
        return approximate(b, op, llvm::map_to_vector(op->getOperands(), [&](Value all) -> Value {
                             return vector::ExtractOp::create(b, all, lane);
                           }));
      });
      result = vector::FromElementsOp::create(b, type, lanes);
    } else {
      result = approximate(b, op, op->getOperands());
    }
    op->getResult(0).replaceAllUsesWith(result);
    op.erase();
  });
}

LogicalResult lowerToNvvm(gpu::GPUModuleOp module, const GpuDescription &gpu) {
  lowerSimtToNvvm(module, gpu);
  useApproximations(module);
  convertPairsToBf16(module);
  convertPairsToFp8(module);
  convertPairsFromFp8(module);
  auto passes = PassManager::on<gpu::GPUModuleOp>(module.getContext());
  passes.enableVerifier(false);
  passes.addPass(createCSEPass());
  passes.addPass(createSCFToControlFlowPass());
  passes.addPass(createConvertGpuOpsToNVVMOps({.useBarePtrCallConv = true}));
  passes.addPass(createReconcileUnrealizedCastsPass());
  // Line tables would only slow ptxas down.
  passes.addPass(createStripDebugInfoPass());
  if (failed(passes.run(module)))
    return failure();
  for (auto array : module.getOps<LLVM::GlobalOp>())
    if (auto bytes = dyn_cast<LLVM::LLVMArrayType>(array.getType());
        bytes && bytes.getElementType().isInteger(8)) {
      array.setAlignment(swizzleAlignment);
      // Upstream's dynamic shared memory is internal, which PTX takes for one static byte.
      if (bytes.getNumElements() == 0)
        array.setLinkage(LLVM::Linkage::External);
    }
  return success();
}

/// Hopper's own instructions need `sm_90a`.
std::string architectureFor(gpu::GPUModuleOp module, const GpuDescription &gpu) {
  return gpu.chip + (holdsAny<simt::WaitWgmmaOp>(module) ? "a" : "");
}

} // namespace

std::string cudaToolkitPath() {
  const char *chosen = std::getenv("CUDA_HOME");
  return chosen && *chosen ? chosen : LFC_CUDA_ROOT;
}

FailureOr<Assembly> compileNvvm(gpu::GPUModuleOp module, const Target &target, KernelForm form) {
  Location location = module.getLoc();
  std::string toolkit = cudaToolkitPath();
  std::string architecture = architectureFor(module, *target.gpu);
  if (failed(checkToolkit(location, target, toolkit)) || failed(lowerToNvvm(module, *target.gpu)))
    return failure();

  using enum gpu::CompilationTarget;
  auto format = form == KernelForm::Llvm ? Offload : form == KernelForm::Ptx ? Assembly : Binary;
  auto chip = cast<gpu::TargetAttrInterface>(
      NVVM::NVVMTargetAttr::get(module.getContext(), /*optLevel=*/3, "nvptx64-nvidia-cuda",
                                architecture, target.gpu->code.features));
  return codegen::Assembly([=, &target]() -> FailureOr<std::string> {
    auto code = chip.serializeToObject(module, gpu::TargetOptions(toolkit, /*librariesToLink=*/{},
                                                                  /*cmdOptions=*/{},
                                                                  /*elfSection=*/{}, format));
    if (!code)
      return emitError(location) << "the kernels did not compile for " << target.gpu->chip
                                 << " with the CUDA toolkit in " << toolkit;
    std::string bytes(code->begin(), code->end());
    if (form != KernelForm::Llvm)
      return bytes;
    llvm::LLVMContext context;
    return llvm::to_string(*cantFail(llvm::parseBitcodeFile({bytes, "kernels"}, context)));
  });
}

} // namespace lfc::codegen
