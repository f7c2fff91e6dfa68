// Prints kernels as CUDA-like C++.
//
// A GPU computes lane by lane, and only its memory accesses are wide. So a vector is printed as one
// variable for each lane, and becomes a `Vector` only where it is loaded or stored. Constants and
// the ops that merely move lanes print nothing.

#include "codegen/gpu/GpuBackends.h"
#include "codegen/gpu/GpuKernel.h"
#include "codegen/gpu/ScalarExpression.h"
#include "codegen/gpu/SimtCall.h"
#include "codegen/gpu/simt/Simt.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/FormatVariadic.h"

#include <numeric>

using namespace mlir;
using llvm::formatv;

namespace lfc::codegen {
namespace {

constexpr StringRef prelude =
#include "codegen/gpu/Prelude.inc"
    ;

constexpr StringRef tensorCores =
#include "codegen/gpu/TensorCores.inc"
    ;

/// For each lane and register, the element's index in a matrix with these strides.
void printPlaces(llvm::raw_ostream &out, StringRef name, const FragmentLayout &layout,
                 Offset strides) {
  out << "constexpr short " << name << "Places[] = {";
  for (int64_t lane = 0; lane < int64_t{1} << layout.lanes.size(); ++lane)
    for (int64_t element = 0; element < layout.size(); ++element) {
      Offset place = FragmentLayout::placeOf(layout.lanes, lane) +
                     FragmentLayout::placeOf(layout.registers, element);
      out << place.row * strides.row + place.column * strides.column << ',';
    }
  out << "};\n";
}

/// A vendor's source has this too, so that a stand-in for their compiler can run it.
void printEmulatedTensorCores(llvm::raw_ostream &out, const MmaDescription &mma) {
  out << formatv("\n#ifdef LFC_EMULATED\nnamespace lfc::emulation::fragments {{\n"
                 "constexpr int m = {0}, n = {1}, k = {2};\n",
                 mma.m, mma.n, mma.k);
  printPlaces(out, "a", mma.a, {mma.k, 1});
  printPlaces(out, "b", mma.b, {1, mma.n});
  printPlaces(out, "c", mma.c, {mma.n, 1});
  out << "} // namespace lfc::emulation::fragments\n" << tensorCores << "#endif\n";
}

/// A name or a constant for each lane of a value. A scalar or a memref has one.
using Lanes = SmallVector<std::string, 1>;

int64_t laneCount(Value value) {
  auto vector = dyn_cast<VectorType>(value.getType());
  return vector ? vector.getNumElements() : 1;
}

StringRef scalarType(Value value) {
  Type type = getElementTypeOrSelf(value);
  return type.isInteger(8) ? "char" : *spellScalarType(type);
}

int64_t arraySize(Value array) { return cast<MemRefType>(array.getType()).getNumElements(); }

bool isPrintable(Type type) {
  auto vector = dyn_cast<VectorType>(type);
  if (vector && (vector.getRank() != 1 || vector.isScalable()))
    return false;
  return succeeded(spellScalarType(getElementTypeOrSelf(type)));
}

class KernelPrinter {
public:
  KernelPrinter(llvm::raw_ostream &out, int64_t warpWidth) : out(out), warpWidth(warpWidth) {}

  LogicalResult printKernel(gpu::GPUFuncOp kernel) {
    if (!llvm::all_of(kernel.front().getArguments(), [&](Value argument) {
          return argument == arenaOf(kernel) || isPrintable(argument.getType());
        }))
      return unsupported(kernel, "with these argument types");
    if (!kernel.getBody().hasOneBlock() || kernel.getNumPrivateAttributions() > 0)
      return unsupported(kernel, "with several blocks, or private attributions");
    auto arguments = kernel.front().getArguments().take_front(kernel.getNumArguments());
    SmallVector<std::string> parameters;
    for (BlockArgument argument : arguments)
      parameters.push_back(
          formatv("{0} *__restrict__ argument{1}", scalarType(argument), argument.getArgNumber()));
    line() << formatv("LFC_KERNEL({0}) {1}({2}) {{\n", kernel.getKnownBlockSize()->front(),
                      kernel.getName(), llvm::join(parameters, ", "));
    ++depth;
    for (BlockArgument argument : arguments)
      defineArray(argument, formatv("argument{0}", argument.getArgNumber()));
    printSharedArrays(kernel.getWorkgroupAttributions());
    if (holdsAny<simt::CopyAsyncOp, simt::WaitCopiesOp>(kernel))
      line() << "AsyncCopies copies;\n";
    --depth;
    if (failed(printBlock(kernel.front(), {})))
      return failure();
    line() << "}\n\n";
    return success();
  }

private:
  llvm::raw_ostream &line() { return out.indent(2 * depth); }
  std::string newName() { return "v" + std::to_string(names++); }
  const std::string &scalar(Value value) { return values[value].front(); }

  static LogicalResult unsupported(Operation *op, StringRef detail) {
    return op->emitOpError("cannot be printed as C++ ") << detail;
  }

  /// Gives `value` new variables that start as `expressions`.
  void define(Value value, ArrayRef<std::string> expressions) {
    bind(value, copy(value, expressions));
  }

  Lanes copy(Value like, ArrayRef<std::string> expressions) {
    Lanes lanes;
    for (const std::string &expression : expressions) {
      lanes.push_back(newName());
      line() << scalarType(like) << ' ' << lanes.back() << " = " << expression << ";\n";
    }
    return lanes;
  }

  //===-- Memory --===//

  void defineArray(Value array, const std::string &first) {
    values[array] = {newName()};
    line() << formatv("const Array<{0}> {1}{{{2}, {3}};\n", scalarType(array), scalar(array), first,
                      arraySize(array));
  }

  std::string declareStorage(Value array) {
    std::string name = newName();
    line() << formatv("alignas({0}) {1} {2}[{3}];\n", arrayAlignment, scalarType(array), name,
                      arraySize(array));
    return name;
  }

  void printSharedArrays(ArrayRef<BlockArgument> arrays) {
    if (arrays.empty())
      return;
    line() << "struct Shared {\n";
    ++depth;
    auto members = llvm::map_to_vector(arrays, [&](Value array) { return declareStorage(array); });
    --depth;
    line() << "};\n";
    line() << "LFC_SHARED(Shared, shared);\n";
    for (auto [array, member] : llvm::zip_equal(arrays, members))
      defineArray(array, "shared." + member);
  }

  template <class Op>
  std::string element(Op access) {
    return formatv("at({0}, {1})", scalar(access.getMemRef()), scalar(access.getIndices()[0]));
  }

  template <class Op>
  std::string elements(Op access) {
    VectorType type = access.getVectorType();
    uint64_t laneBytes = DataLayout().getTypeSize(type.getElementType());
    // C++ would pad a vector to its alignment.
    uint64_t alignment =
        std::gcd(access.getAlignment().value_or(1), laneBytes * type.getDimSize(0));
    return formatv("vectorAt<{0}, {1}>({2}, {3})", type.getDimSize(0),
                   std::max(alignment, laneBytes), scalar(access.getBase()),
                   scalar(access.getIndices()[0]));
  }

  void print(memref::AllocaOp op) { defineArray(op, declareStorage(op)); }

  void print(memref::ViewOp op) {
    defineArray(op, formatv("reinterpret_cast<{0} *>({1}.first + {2})", scalarType(op),
                            scalar(op.getSource()), scalar(op.getByteShift())));
  }

  void print(memref::LoadOp op) { define(op, element(op)); }

  void print(memref::StoreOp op) {
    line() << element(op) << " = " << scalar(op.getValue()) << ";\n";
  }

  void print(vector::LoadOp op) {
    std::string name = newName();
    line() << "const auto " << name << " = " << elements(op) << ";\n";
    for (int64_t lane = 0; lane < laneCount(op); ++lane)
      values[op].push_back(formatv("{0}.lane[{1}]", name, lane));
  }

  void print(vector::StoreOp op) {
    line() << elements(op) << " = {{" << llvm::join(values[op.getValueToStore()], ", ") << "}};\n";
  }

  //===-- Lanes --===//

  void bind(Value value, Lanes lanes) { values[value] = std::move(lanes); }

  LogicalResult print(arith::ConstantOp op) {
    SmallVector<Attribute> numbers = {op.getValue()};
    if (auto dense = dyn_cast<DenseElementsAttr>(op.getValue()))
      numbers = llvm::to_vector(dense.getValues<Attribute>());
    for (Attribute number : numbers) {
      FailureOr<std::string> text = spellConstant(number);
      if (failed(text))
        return unsupported(op, "with this kind of value");
      values[op].push_back(*text);
    }
    return success();
  }

  void print(vector::BroadcastOp op) {
    Lanes lanes = values[op.getSource()];
    lanes.resize(laneCount(op), std::string(lanes.front()));
    bind(op, lanes);
  }

  void print(vector::FromElementsOp op) {
    bind(op, llvm::map_to_vector<1>(op.getElements(), [&](Value v) { return scalar(v); }));
  }

  LogicalResult print(vector::ShuffleOp op) {
    Lanes both = values.at(op.getV1());
    llvm::append_range(both, values.at(op.getV2()));
    if (llvm::is_contained(op.getMask(), vector::ShuffleOp::kPoisonIndex))
      return unsupported(op, "with an undefined lane");
    bind(op, llvm::map_to_vector<1>(op.getMask(), [&](int64_t lane) { return both[lane]; }));
    return success();
  }

  LogicalResult print(vector::ExtractOp op) {
    ArrayRef<int64_t> lane = op.getStaticPosition();
    if (lane.empty() || lane[0] < 0)
      return unsupported(op, "without a constant lane");
    bind(op, {values[op.getSource()][lane[0]]});
    return success();
  }

  LogicalResult printElementwise(Operation *op) {
    if (op->getNumResults() == 0 || !op->hasTrait<OpTrait::Elementwise>())
      return unsupported(op, "for a GPU");
    for (OpResult result : op->getResults()) {
      Lanes expressions;
      for (int64_t lane = 0; lane < laneCount(result); ++lane) {
        auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
          return values[operand][isa<VectorType>(operand.getType()) ? lane : 0];
        });
        FailureOr<std::string> text = spellElementwise(result, operands);
        if (failed(text))
          return unsupported(op, formatv("for {0}", op->getOperand(0).getType()).str());
        expressions.push_back(*text);
      }
      define(result, expressions);
    }
    return success();
  }

  //===-- Threads --===//

  template <class Op>
  LogicalResult printCoordinate(Op op, const std::string &text) {
    if (op.getDimension() != gpu::Dimension::x)
      return unsupported(op, "for a dimension other than x");
    define(op, text);
    return success();
  }

  LogicalResult print(gpu::ThreadIdOp op) { return printCoordinate(op, "threadIdx.x"); }
  LogicalResult print(gpu::BlockIdOp op) { return printCoordinate(op, "blockIdx.x"); }

  void print(gpu::BarrierOp) { line() << "__syncthreads();\n"; }

  LogicalResult print(gpu::ShuffleOp op) {
    Type type = op.getValue().getType();
    if (op.getMode() != gpu::ShuffleMode::XOR || getConstantIntValue(op.getWidth()) != warpWidth ||
        !(type.isF32() || type.isInteger(32)))
      return unsupported(
          op, formatv("unless it is an xor of f32 or i32 among all {0} lanes", warpWidth).str());
    define(
        op.getShuffleResult(),
        formatv("LFC_SHUFFLE_XOR({0}, {1})", scalar(op.getValue()), scalar(op.getOffset())).str());
    bind(op.getValid(), {"true"});
    return success();
  }

  void print(simt::WaitWgmmaOp op) {
    for (auto [result, sum] : llvm::zip_equal(op.getResults(), op.getSums()))
      bind(result, values[sum]);
  }

  LogicalResult printSimt(Operation *op) {
    std::string results = newName();
    auto nameOf = [&](Value value) { return scalar(value); };
    SimtCall call(op, results, nameOf);
    if (op->getNumResults() > 0)
      line() << formatv("{0} {1}[{2}] = {{{3}};\n", scalarType(op->getResult(0)), results,
                        op->getNumResults(),
                        llvm::join(llvm::map_range(call.initial, nameOf), ", "));
    for (OpResult result : op->getResults())
      bind(result, {formatv("{0}[{1}]", results, result.getResultNumber()).str()});
    line() << call.statement << '\n';
    return success();
  }

  //===-- Control flow --===//

  LogicalResult print(scf::ForOp op) {
    for (auto [result, carried, initial] :
         llvm::zip_equal(op.getResults(), op.getRegionIterArgs(), op.getInitArgs())) {
      define(result, values[initial]);
      bind(carried, values[result]);
    }
    Value counter = op.getInductionVar();
    values[counter] = {newName()};
    StringRef order = op.getUnsignedCmp() ? "U64" : counter.getType().isInteger(32) ? "I32" : "I64";
    line() << formatv("for ({0} {1} = {2}; {3}({1}) < {3}({4}); {1} += {5}) {{\n",
                      scalarType(counter), scalar(counter), scalar(op.getLowerBound()), order,
                      scalar(op.getUpperBound()), scalar(op.getStep()));
    if (failed(printBlock(*op.getBody(), op.getResults())))
      return failure();
    line() << "}\n";
    return success();
  }

  LogicalResult print(scf::IfOp op) {
    for (Value result : op.getResults())
      define(result, Lanes(laneCount(result), "{}"));
    line() << "if (" << scalar(op.getCondition()) << ") {\n";
    if (failed(printBlock(*op.thenBlock(), op.getResults())))
      return failure();
    if (op.elseBlock()) {
      line() << "} else {\n";
      if (failed(printBlock(*op.elseBlock(), op.getResults())))
        return failure();
    }
    line() << "}\n";
    return success();
  }

  /// Prints `block`, and assigns what it yields to the variables of `results`.
  LogicalResult printBlock(Block &block, ValueRange results) {
    ++depth;
    for (Operation &op : block.without_terminator())
      if (failed(printOperation(&op)))
        return failure();
    // A loop may yield one carried variable into another, so those are read before any is written.
    llvm::StringSet<> written;
    for (Value result : results)
      written.insert_range(values[result]);
    SmallVector<std::pair<std::string, std::string>> assignments;
    for (auto [result, yielded] : llvm::zip_equal(results, block.getTerminator()->getOperands()))
      for (auto [to, from] : llvm::zip_equal(values.at(result), values.at(yielded)))
        assignments.emplace_back(to, written.contains(from) ? copy(result, from).front() : from);
    for (const auto &[to, from] : assignments)
      line() << to << " = " << from << ";\n";
    --depth;
    return success();
  }

  LogicalResult printOperation(Operation *op) {
    for (Type type : op->getResultTypes())
      if (!isPrintable(type) ||
          (isa<MemRefType>(type) && !isa<memref::AllocaOp, memref::ViewOp>(op)))
        return unsupported(op, formatv("with the type {0}", type).str());
    return llvm::TypeSwitch<Operation *, LogicalResult>(op)
        .Case<gpu::BarrierOp, memref::AllocaOp, memref::LoadOp, memref::StoreOp, memref::ViewOp,
              simt::WaitWgmmaOp, vector::BroadcastOp, vector::FromElementsOp, vector::LoadOp,
              vector::StoreOp>([&](auto infallible) {
          print(infallible);
          return success();
        })
        .Case<arith::ConstantOp, gpu::BlockIdOp, gpu::ShuffleOp, gpu::ThreadIdOp, scf::ForOp,
              scf::IfOp, vector::ExtractOp, vector::ShuffleOp>(
            [&](auto known) { return print(known); })
        .Default([&](Operation *) {
          return isa<simt::SimtDialect>(op->getDialect()) ? printSimt(op) : printElementwise(op);
        });
  }

  llvm::raw_ostream &out;
  int64_t warpWidth;
  DenseMap<Value, Lanes> values;
  int names = 0;
  int depth = 0;
};

} // namespace

FailureOr<std::string> printGpuSource(gpu::GPUModuleOp module, const Target &target) {
  if (failed(verifyGpuKernels(module, *target.gpu)))
    return failure();
  std::string source;
  llvm::raw_string_ostream out(source);
  const CodeDescription &code = target.gpu->code;
  out << "#define LFC_WARP_WIDTH " << target.gpu->warpWidth << "\n#ifndef LFC_EMULATED\n";
  for (const std::string &header : code.headers)
    out << "#include <" << header << ">\n";
  for (auto [macro, spelling] : {std::pair{"LFC_BF16", &code.bf16Type},
                                 {"LFC_ROUND_TO_BF16", &code.bf16Rounding},
                                 {"LFC_SHUFFLE_XOR(value, mask)", &code.shuffle},
                                 {"LFC_MMA(d, a, b, c)", &code.mma}})
    if (!spelling->empty())
      out << "#define " << macro << ' ' << *spelling << '\n';
  out << "#endif\n\n" << prelude;
  if (llvm::any_of(module.getOps<gpu::GPUFuncOp>(), arenaOf))
    printEmulatedTensorCores(out, *target.gpu->mma);
  out << "\nnamespace lfc::kernels {\n\n";
  for (auto kernel : module.getOps<gpu::GPUFuncOp>())
    if (failed(KernelPrinter(out, target.gpu->warpWidth).printKernel(kernel)))
      return failure();
  out << "} // namespace lfc::kernels\n";
  return source;
}

} // namespace lfc::codegen
