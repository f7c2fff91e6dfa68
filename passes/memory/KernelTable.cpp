#include "passes/memory/KernelTable.h"

#include "mlir/IR/Builders.h"

#include <numeric>

using namespace mlir;

namespace lfc::passes {
namespace {

/// In elements: the widest vector of any target.
constexpr int64_t usefulAlignment = 16;

/// Equal for bodies that differ only in locations. Names, types and attributes are all uniqued.
std::vector<uintptr_t> structureOf(Block &body, ArrayRef<Attribute> context) {
  std::vector<uintptr_t> key;
  auto note = [&](auto uniqued) {
    key.push_back(reinterpret_cast<uintptr_t>(uniqued.getAsOpaquePointer()));
  };
  llvm::for_each(context, note);
  DenseMap<Value, uintptr_t> numbers;
  for (Value argument : body.getArguments())
    numbers.try_emplace(argument, numbers.size());
  for (Operation &op : body) {
    note(op.getName());
    note(op.getPropertiesAsAttribute());
    for (Value operand : op.getOperands())
      key.push_back(numbers.at(operand));
    for (Value result : op.getResults()) {
      note(result.getType());
      numbers.try_emplace(result, numbers.size());
    }
  }
  return key;
}

/// What a profiler shows: the end of the last layer name in the location, such as `mlp`.
std::string stemOf(Location location) {
  std::string stem = "fusion";
  location->walk([&](Location part) {
    if (auto name = dyn_cast<NameLoc>(part))
      stem = name.getName().getValue().substr(name.getName().getValue().rfind('.') + 1);
    return WalkResult::advance();
  });
  std::ranges::replace_if(stem, [](char c) { return !llvm::isAlnum(c); }, '_');
  return stem;
}

} // namespace

exec::KernelOp KernelTable::kernelFor(graph::FusionOp fusion, ValueRange inputs,
                                      ValueRange outputs) {
  int64_t alignment = usefulAlignment;
  for (Value value : llvm::concat<Value>(inputs, outputs)) {
    auto view = value.getDefiningOp<exec::ViewOp>();
    if (view.getType().getRank() > 0) // a scalar is never part of a vector
      alignment = std::gcd(alignment, view.getOffset() / graph::elementBytes(view.getType()));
  }
  auto overwrites = llvm::map_to_vector(outputs, [&](Value output) -> int64_t {
    auto input = llvm::find(inputs, output);
    return input == inputs.end() ? -1 : input - inputs.begin();
  });

  OpBuilder builder(fusion->getParentOfType<func::FuncOp>());
  ArrayAttr inputTypes = builder.getTypeArrayAttr(inputs.getTypes());
  ArrayAttr outputTypes = builder.getTypeArrayAttr(outputs.getTypes());
  exec::KernelOp &kernel = kernels[structureOf(
      fusion.getBody().front(), {inputTypes, outputTypes, builder.getDenseI64ArrayAttr(overwrites),
                                 builder.getI64IntegerAttr(alignment),
                                 builder.getI64IntegerAttr(fusion.getLimit().value_or(0))})];
  if (!kernel) {
    std::string name = "k" + std::to_string(kernels.size() - 1) + "_" + stemOf(fusion.getLoc());
    kernel = exec::KernelOp::create(builder, fusion.getLoc(), name, inputTypes, outputTypes,
                                    overwrites, alignment, fusion.getLimitAttr());
    kernel.getBody().takeBody(fusion.getBody());
  }
  return kernel;
}

} // namespace lfc::passes
