// `simt` as PTX. Most is inline assembly: upstream's wgmma takes no operand in registers, and its
// fence and wait have no operands, so LLVM would move the sums' uses across them.

#include "codegen/gpu/GpuBackends.h"
#include "codegen/gpu/GpuKernel.h"
#include "codegen/gpu/simt/Simt.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using llvm::formatv;

namespace lfc::codegen {
namespace {

using Values = SmallVector<Value>;

/// `$first, ..., $(first + count - 1)`, in braces.
std::string operandList(size_t first, size_t count) {
  auto name = [](size_t number) { return "$" + std::to_string(number); };
  return "{" + llvm::join(llvm::map_range(llvm::seq(first, first + count), name), ", ") + "}";
}

class PtxWriter {
public:
  explicit PtxWriter(gpu::GPUFuncOp kernel) : b(kernel.getLoc(), kernel.getContext()) {
    b.setInsertionPointToStart(&kernel.front());
    for (const TensorMap &map : tensorMapsOf(kernel)) {
      unsigned place = kernel.getNumArguments();
      std::ignore = kernel.insertArgument(place, MemRefType::get(tensorMapBytes, b.getI8Type()), {},
                                          kernel.getLoc());
      Value address = addressOf(kernel.getArgument(place), constant(0, b.getIndexType()));
      maps.emplace_back(map, address);
      // CUDA asks this of each block that uses a tensor map in global memory.
      Value leads = arith::CmpIOp::create(b, arith::CmpIPredicate::eq,
                                          gpu::ThreadIdOp::create(b, gpu::Dimension::x),
                                          constant(0, b.getIndexType()));
      assemble("@$0 fence.proxy.tensormap::generic.acquire.sys [$1], 128;", {leads, address});
    }
  }

  void replace(Operation *op) {
    b.setInsertionPoint(op);
    Values results =
        TypeSwitch<Operation *, Values>(op)
            .Case<simt::PackOp, simt::MmaOp, simt::LdmatrixOp, simt::CopyAsyncOp,
                  simt::CommitCopiesOp, simt::WaitCopiesOp, simt::WgmmaOp, simt::WaitWgmmaOp,
                  simt::FenceOp, simt::TmaLoadOp, simt::BarrierInitOp, simt::BarrierExpectOp,
                  simt::BarrierWaitOp, simt::BarrierEndOp>([&](auto own) { return lower(own); });
    op->replaceAllUsesWith(results);
    op->erase();
  }

private:
  static constexpr int64_t tensorMapBytes = 128;

  Value constant(int64_t number, Type type) {
    return arith::ConstantOp::create(b, b.getIntegerAttr(type, number));
  }

  /// 32 bits in shared memory, and 64 elsewhere.
  Value addressOf(Value array, Value index) {
    Value bytes =
        constant(getElementTypeOrSelf(array).getIntOrFloatBitWidth() / 8, index.getType());
    Value base = memref::ExtractAlignedPointerAsIndexOp::create(b, array);
    Value address = arith::AddIOp::create(b, base, arith::MulIOp::create(b, index, bytes));
    bool isShared =
        gpu::GPUDialect::hasWorkgroupMemoryAddressSpace(cast<MemRefType>(array.getType()));
    return arith::IndexCastUIOp::create(b, b.getIntegerType(isShared ? 32 : 64), address);
  }

  template <class Op>
  Value barrierOf(Op op) {
    return addressOf(op.getBarriers(), op.getBarrier());
  }

  Type bundleOf(TypeRange types) {
    return types.size() == 1
               ? types.front()
               : LLVM::LLVMStructType::getLiteral(b.getContext(), llvm::to_vector(types));
  }

  Values unbundle(Value bundle, size_t count) {
    if (count == 1)
      return {bundle};
    return llvm::map_to_vector(llvm::seq<int64_t>(count), [&](int64_t member) -> Value {
      return LLVM::ExtractValueOp::create(b, bundle, member);
    });
  }

  /// `$n` are `sums` f32 results, and then the inputs. Results start as `tied`, if there are any.
  Values assemble(const Twine &text, ArrayRef<Value> inputs = {}, size_t sums = 0,
                  ValueRange tied = {}) {
    SmallVector<std::string> constraints(sums, "=f");
    for (Value input : inputs) {
      unsigned bits = input.getType().getIntOrFloatBitWidth();
      constraints.emplace_back(bits == 1 ? "b" : bits == 32 ? "r" : "l");
    }
    for (size_t result = 0; result < tied.size(); ++result)
      constraints.push_back(std::to_string(result));
    constraints.emplace_back("~{memory}");
    Values operands(inputs);
    llvm::append_range(operands, tied);
    SmallVector<Type, 1> results;
    if (sums > 0)
      results.push_back(bundleOf(SmallVector<Type>(sums, b.getF32Type())));
    auto op = LLVM::InlineAsmOp::create(
        b, results, operands, text.str(), llvm::join(constraints, ","), /*has_side_effects=*/true,
        /*is_align_stack=*/false, LLVM::tailcallkind::TailCallKind::None, nullptr, nullptr);
    return sums > 0 ? unbundle(op.getRes(), sums) : Values();
  }

  Values lower(simt::PackOp op) { return {packWord(b, op.getLow(), op.getHigh())}; }

  Values lower(simt::MmaOp op) {
    if (op.getFp8())
      return assemble(
          formatv("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {0}, {1}, {2}, {0};",
                  operandList(0, 4), operandList(4, 4), operandList(8, 2)),
          llvm::to_vector(llvm::concat<Value>(op.getA(), op.getB())), 4, op.getC());
    using enum NVVM::MMALayout;
    Value sums = NVVM::MmaOp::create(b, bundleOf(op.getResultTypes()), op.getA(), op.getB(),
                                     op.getC(), {16, 8, 16}, std::nullopt, std::nullopt,
                                     std::array{NVVM::MMATypes::bf16, NVVM::MMATypes::bf16},
                                     std::array{row, col});
    return unbundle(sums, op.getNumResults());
  }

  Values lower(simt::LdmatrixOp op) {
    auto shared = LLVM::LLVMPointerType::get(b.getContext(), /*addressSpace=*/3);
    Value pointer = LLVM::IntToPtrOp::create(b, shared, addressOf(op.getArray(), op.getIndex()));
    Value words = NVVM::LdMatrixOp::create(
        b, bundleOf(op.getResultTypes()), pointer, op.getNumResults(),
        op.getTransposed() ? NVVM::MMALayout::col : NVVM::MMALayout::row,
        NVVM::LdStMatrixShapeAttr::get(b.getContext(), 8, 8), NVVM::LdStMatrixEltType::B16);
    return unbundle(words, op.getNumResults());
  }

  Values lower(simt::CopyAsyncOp op) {
    Value whole = constant(16, b.getI32Type()), none = constant(0, b.getI32Type());
    return assemble("cp.async.cg.shared.global [$0], [$1], 16, $2;",
                    {addressOf(op.getTarget(), op.getTargetIndex()),
                     addressOf(op.getSource(), op.getSourceIndex()),
                     arith::SelectOp::create(b, op.getValid(), whole, none)});
  }

  Values lower(simt::CommitCopiesOp) { return assemble("cp.async.commit_group;"); }
  Values lower(simt::WaitCopiesOp op) {
    return assemble("cp.async.wait_group " + Twine(op.getPending()) + ";");
  }

  /// In units of 16 bytes, as a matrix descriptor has it.
  Value descriptorStart(Value array, Value start) {
    Type word = b.getI32Type();
    Value address = arith::AndIOp::create(b, addressOf(array, start), constant(0x3FFFF, word));
    return arith::ShRUIOp::create(b, address, constant(4, word));
  }

  /// Sets `name` to one step's matrix descriptor. Its fields count 16 bytes: the start, from bit 16
  /// the way to the next panel, and from bit 32 to the next 8 rows. Bit 62 on names the swizzle.
  /// LLVM would hoist each step's descriptor out of a loop, into two registers, if it saw them.
  static std::string describeStep(StringRef name, size_t start, int64_t step,
                                  ArrayRef<int64_t> layout) {
    int64_t rowBytes = 2 * layout[0], panelBytes = 2 * layout[1];
    int64_t swizzle = rowBytes == 128 ? 1 : rowBytes == 64 ? 2 : 3;
    // No step carries into the next field, as shared memory ends below 2^18.
    return formatv("\n\tadd.u32 low, ${0}, {1};\n\tmov.b32 high, {2};\n\tmov.b64 {3}, {4};", start,
                   (panelBytes / 16 << 16) + 2 * step / 16, swizzle << 30 | 8 * rowBytes / 16, name,
                   "{low, high}");
  }

  Values lower(simt::WgmmaOp op) {
    size_t sums = op.getNumResults();
    Values inputs = {descriptorStart(op.getB(), op.getBStart())};
    llvm::append_range(inputs, op.getAWords());
    if (op.getA())
      inputs.push_back(descriptorStart(op.getA(), op.getAStart()));
    std::string transposes; // which only 16-bit operands can have
    for (ArrayRef<int64_t> layout : {op.getALayout(), op.getBLayout()})
      if (!layout.empty() && !op.getFp8())
        transposes += ", " + std::to_string(layout[2]);
    // One statement, so that every register is written before the fence.
    std::string text =
        "{\n\t.reg .b32 low, high;\n\t.reg .b64 left, right;\n\twgmma.fence.sync.aligned;";
    for (auto [step, ofB] : llvm::enumerate(op.getBSteps())) {
      text += describeStep("right", sums, ofB, op.getBLayout());
      if (op.getA())
        text += describeStep("left", sums + 1, op.getASteps()[step], op.getALayout());
      text +=
          formatv("\n\twgmma.mma_async.sync.aligned.m64n{0}{1} {2}, {3}, right, {4}, 1, 1{5};",
                  2 * sums, op.getFp8() ? "k32.f32.e4m3.e4m3" : "k16.f32.bf16.bf16",
                  operandList(0, sums), op.getA() ? "left" : operandList(sums + 1 + 4 * step, 4),
                  step > 0 || !(op.getC().empty() || op.getOverwrites()) ? 1 : 0, transposes);
    }
    if (op.getCommits())
      text += "\n\twgmma.commit_group.sync.aligned;";
    return assemble(text + "\n\t}", inputs, sums, op.getC());
  }

  Values lower(simt::WaitWgmmaOp op) {
    return assemble("wgmma.wait_group.sync.aligned " + Twine(op.getPending()) + ";", {},
                    op.getNumResults(), op.getSums());
  }

  Values lower(simt::FenceOp) { return assemble("fence.proxy.async.shared::cta;"); }

  Values lower(simt::TmaLoadOp op) {
    TensorMap own = tensorMapOf(op);
    Value map = llvm::find_if(maps, [&](const auto &entry) { return entry.first == own; })->second;
    Values inputs = {op.getCondition(), addressOf(op.getTarget(), op.getTargetIndex()), map,
                     barrierOf(op)};
    llvm::append_range(inputs, llvm::reverse(op.getCoordinates()));
    return assemble(formatv("@$0 cp.async.bulk.tensor.{0}d.shared::cluster.global.mbarrier::"
                            "complete_tx::bytes [$1], [$2, {1}], [$3];",
                            own.sizes.size(), operandList(4, own.sizes.size())),
                    inputs);
  }

  Values lower(simt::BarrierInitOp op) {
    return assemble("@$0 mbarrier.init.shared::cta.b64 [$1], 1;",
                    {op.getCondition(), barrierOf(op)});
  }

  Values lower(simt::BarrierExpectOp op) {
    return assemble("@$0 mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], " +
                        Twine(op.getBytes()) + ";",
                    {op.getCondition(), barrierOf(op)});
  }

  Values lower(simt::BarrierWaitOp op) {
    return assemble("{\n\t.reg .pred done;\n\tagain:\n\t"
                    "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;\n\t"
                    "@!done bra again;\n\t}",
                    {barrierOf(op), op.getParity()});
  }

  Values lower(simt::BarrierEndOp op) {
    return assemble("@$0 mbarrier.inval.shared::cta.b64 [$1];", {op.getCondition(), barrierOf(op)});
  }

  ImplicitLocOpBuilder b;
  SmallVector<std::pair<TensorMap, Value>, 0> maps;
};

/// A launch may ask for more than a kernel may declare.
void makeArenaDynamic(gpu::GPUFuncOp kernel, BlockArgument arena) {
  auto b = ImplicitLocOpBuilder::atBlockBegin(kernel.getLoc(), &kernel.front());
  Type unsized = cast<MemRefType>(arena.getType()).clone({ShapedType::kDynamic});
  arena.replaceAllUsesWith(gpu::DynamicSharedMemoryOp::create(b, unsized));
}

} // namespace

void lowerSimtToNvvm(gpu::GPUModuleOp module, const GpuDescription &gpu) {
  module.getContext()->loadDialect<NVVM::NVVMDialect, LLVM::LLVMDialect>();
  for (auto kernel : module.getOps<gpu::GPUFuncOp>()) {
    if (BlockArgument arena = arenaOf(kernel)) {
      // The attribution is left unused, and LLVM drops it.
      if (gpu.dynamicSharedBytes > 0)
        makeArenaDynamic(kernel, arena);
      // Or ptxas would spill, to fit more blocks on a multiprocessor.
      kernel->setAttr(NVVM::NVVMDialect::getMinctasmAttrName(),
                      Builder(kernel.getContext()).getI32IntegerAttr(1));
    }
    PtxWriter writer(kernel);
    kernel.walk([&](Operation *op) {
      if (isa<simt::SimtDialect>(op->getDialect()))
        writer.replace(op);
    });
  }
}

} // namespace lfc::codegen
