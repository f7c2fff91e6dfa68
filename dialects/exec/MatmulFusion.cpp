#include "dialects/exec/MatmulFusion.h"

#include "dialects/graph/Fusion.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace lfc::exec {
namespace {

bool sumsEachRow(Operation *op) {
  auto reduce = dyn_cast<graph::ReduceOp>(op);
  return reduce && reduce.isRowReduction() && reduce.getKind() == graph::ReduceKind::Sum;
}

bool cutsIntoParts(graph::SplitOp split, int64_t columns) {
  ArrayRef<int64_t> cut = graph::shapeOf(split.getInput()).drop_front(split.getDimension());
  return ShapedType::getNumElements(cut) == columns && llvm::all_equal(split.getResultTypes());
}

/// Follows the result through reshapes, widening and one split, to the ops that compute with it.
/// Fails unless each of those takes an element at its own place in the domain.
LogicalResult findReads(Epilogue &epilogue, Value result, int64_t columns,
                        ArrayRef<int64_t> domain) {
  struct Reached {
    Value value;
    int64_t part = 0, parts = 1;
  };
  SmallVector<Reached> pending = {{result}};
  while (!pending.empty()) {
    auto [value, part, parts] = pending.pop_back_val();
    for (Operation *user : value.getUsers()) {
      auto split = dyn_cast<graph::SplitOp>(user);
      if (isa<graph::ReshapeOp, arith::ExtFOp>(user)) {
        pending.push_back({user->getResult(0), part, parts});
      } else if (split && parts == 1 && cutsIntoParts(split, columns)) {
        for (OpResult each : split.getResults())
          pending.push_back({each, each.getResultNumber(), split.getNumResults()});
      } else if ((user->hasTrait<OpTrait::Elementwise>() || sumsEachRow(user) ||
                  isa<graph::QuantizeOp>(user)) &&
                 graph::shapeOf(value) == domain) {
        epilogue.parts = parts; // the same for all reads, since they are of one size
        epilogue.reads.push_back({value, part});
      } else {
        return failure();
      }
    }
  }
  return success(llvm::all_of(llvm::seq(epilogue.parts), [&](int64_t part) {
    return llvm::any_of(epilogue.reads, [&](Epilogue::Read read) { return read.part == part; });
  }));
}

/// The inputs, and the values among `stored`, from which `values` are computed.
SmallVector<Value> sourcesOf(ArrayRef<Value> values, ArrayRef<Value> stored) {
  llvm::SetVector<Value> reached(values.begin(), values.end());
  SmallVector<Value> sources;
  for (size_t next = 0; next < reached.size(); ++next) {
    Value value = reached[next];
    if (isa<BlockArgument>(value) || llvm::is_contained(stored, value))
      sources.push_back(value);
    else
      reached.insert_range(value.getDefiningOp()->getOperands());
  }
  return sources;
}

/// Fails unless the remainder can do without the result, and finds its inputs unchanged.
LogicalResult checkRemainder(Epilogue &epilogue, KernelOp kernel, Value result) {
  Operation *yield = kernel.getBody().front().getTerminator();
  auto valuesOf = [&](ArrayRef<unsigned> outputs) {
    return llvm::map_to_vector(outputs, [&](unsigned i) { return yield->getOperand(i); });
  };
  SmallVector<Value> stored = valuesOf(epilogue.elements), readBefore = sourcesOf(stored, {});
  for (Value source : sourcesOf(valuesOf(epilogue.remainder), stored)) {
    auto input = dyn_cast<BlockArgument>(source);
    if (source == result || (input && llvm::any_of(epilogue.elements, [&](unsigned output) {
                               return kernel.getOverwrites()[output] == input.getArgNumber();
                             })))
      return failure();
    if (ShapedType type = graph::typeOf(source); !input || llvm::is_contained(readBefore, source))
      epilogue.bytesReadAgain += type.getNumElements() * graph::elementBytes(type);
  }
  return success();
}

} // namespace

std::optional<Epilogue> Epilogue::of(KernelOp kernel, unsigned input, int64_t columns) {
  graph::FusionAnalysis fusion(kernel.getBody().front());
  ArrayRef<int64_t> domain = fusion.getDomain().shape;
  Value result = fusion.getBody().getArgument(input);
  Epilogue epilogue;
  if (failed(findReads(epilogue, result, columns, domain)))
    return std::nullopt;
  if (int64_t matrices = fusion.getDomain().tiledMatrices; matrices > 0) {
    epilogue.quantizes = true;
    for (auto op : fusion.getBody().getOps<graph::QuantizeOp>())
      epilogue.needsAlignedRows |= op.getTransposed() || op.getScaling() == graph::Scaling::Squares;
    bool tilesAgree = matrices == 1 && domain.back() * epilogue.parts == columns &&
                      (epilogue.parts == 1 || domain.back() % graph::scaleBlock == 0);
    return tilesAgree ? std::optional(epilogue) : std::nullopt;
  }

  for (auto [output, value] : llvm::enumerate(fusion.getResults())) {
    Operation *op = value.getDefiningOp();
    auto layout = cast<MemRefType>(cast<TypeAttr>(kernel.getOutputs()[output]).getValue());
    if (fusion.spansDomain(value) && fusion.stageOf(value) == 0)
      epilogue.elements.push_back(output);
    else if (sumsEachRow(op) && fusion.stageOf(value) == 1 && layout.getLayout().isIdentity() &&
             domain.back() * epilogue.parts == columns)
      epilogue.rowSums.push_back(output);
    else
      epilogue.remainder.push_back(output);
  }
  if (epilogue.remainder.empty())
    return epilogue;
  epilogue.remainder.append(std::exchange(epilogue.rowSums, {}));
  if (failed(checkRemainder(epilogue, kernel, result)))
    return std::nullopt;
  return epilogue;
}

bool canBePrologue(KernelOp kernel) {
  graph::FusionAnalysis fusion(kernel.getBody().front());
  return fusion.getResults().size() == 1 && fusion.spansDomain(fusion.getResults().front()) &&
         !fusion.getDomain().byRows && fusion.getDomain().tiledMatrices == 0;
}

std::optional<std::pair<graph::EmbeddingOp, unsigned>> gatherOf(KernelOp kernel) {
  auto lookUp =
      kernel.getBody().front().getTerminator()->getOperand(0).getDefiningOp<graph::EmbeddingOp>();
  if (!lookUp)
    return std::nullopt;
  Value table = lookUp.getTable();
  while (auto reshape = table.getDefiningOp<graph::ReshapeOp>())
    table = reshape.getInput();
  auto input = dyn_cast<BlockArgument>(table);
  if (!input)
    return std::nullopt;
  Type layout = cast<TypeAttr>(kernel.getInputs()[input.getArgNumber()]).getValue();
  if (!cast<MemRefType>(layout).getLayout().isIdentity())
    return std::nullopt;
  return std::pair(lookUp, input.getArgNumber());
}

bool overlap(Value first, Value second) {
  return accessTo(first, true).conflictsWith(accessTo(second, true));
}

std::optional<MatmulFusion> MatmulFusion::of(Operation *command) {
  if (isa<GemmOp, GroupedGemmOp>(command))
    return MatmulFusion{command};
  auto wrapper = dyn_cast<ReplaceableOp>(command);
  if (!wrapper || wrapper.getKind() != matmulKind)
    return std::nullopt;

  SmallVector<Operation *> parts = partsOf(wrapper);
  MatmulFusion fusion{mainCommandOf(parts)};
  for (Operation *part : llvm::make_range(parts.begin(), llvm::find(parts, fusion.matmul))) {
    auto launch = dyn_cast<LaunchOp>(part);
    if (!launch) {
      fusion.lowRankTerm = part;
      continue;
    }
    bool makesA = overlap(launch.getOutputs().front(), fusion.matmul->getOperand(0));
    fusion.prologues[makesA ? 0 : 1] = launch;
  }
  if (fusion.matmul == parts.back())
    return fusion;

  auto dense = dyn_cast<GemmOp>(fusion.matmul);
  Value result = dense ? dense.getC() : cast<GroupedGemmOp>(fusion.matmul).getC();
  auto isResult = [&](Value view) { return overlap(view, result); };
  fusion.epilogue = cast<LaunchOp>(parts.back());
  OperandRange inputs = fusion.epilogue.getInputs();
  fusion.resultInput = llvm::find_if(inputs, isResult) - inputs.begin();
  fusion.storesResult =
      llvm::none_of(fusion.epilogue.getOutputs(), isResult) && !isInternal(wrapper, result);
  return fusion;
}

} // namespace lfc::exec
