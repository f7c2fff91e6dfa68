#include "dialects/dist/Mesh.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_MERGEPROJECTIONS
#include "passes/Passes.h.inc"

namespace {

/// Matmuls of one input with [out, in] weights, all with a bias or all without, that are
/// trained alike, and whose outputs are cut by the same mesh axes.
using Siblings = SmallVector<MatmulOp, 3>;

/// The weights that siblings use, and then the biases.
ArrayAttr parametersOf(Siblings &siblings) {
  SmallVector<Attribute> names;
  for (MatmulOp gemm : siblings)
    names.push_back(gemm.getRhs().getDefiningOp<WeightOp>().getParameterAttr());
  for (MatmulOp gemm : siblings)
    if (gemm.getBias())
      names.push_back(gemm.getBias().getDefiningOp<WeightOp>().getParameterAttr());
  return ArrayAttr::get(siblings.front().getContext(), names);
}

bool isProjection(MatmulOp gemm) {
  return gemm.getTransposeRhs() && !gemm.getTransposeLhs() && !gemm.getInit() && !gemm.getExact() &&
         llvm::all_of(gemm->getOperands().drop_front(),
                      [](Value operand) { return operand.getDefiningOp<WeightOp>(); });
}

/// Stacks parameters along their first dimension, as `attn.q.weight+k.weight`.
ParameterOp stack(SymbolTable &symbols, ArrayRef<Attribute> names) {
  auto parts = llvm::map_to_vector(names, [&](Attribute name) {
    return symbols.lookup<ParameterOp>(cast<FlatSymbolRefAttr>(name).getAttr());
  });
  StringRef first = parts.front().getSymName();
  SmallVector<StringRef> partNames;
  llvm::SetVector<StringRef> rowAxes;
  SmallVector<Attribute> segments;
  int64_t elements = 0;
  for (ParameterOp part : parts) {
    StringRef name = part.getSymName();
    size_t shared = std::ranges::mismatch(name, first).in1 - name.begin();
    partNames.push_back(name == first ? name : name.substr(name.rfind('.', shared) + 1));
    rowAxes.insert(cast<StringAttr>(part.getAxes()[0]).getValue());
    for (auto segment : part.getSegments().getAsRange<SegmentAttr>())
      segments.push_back(segment.withOffset(elements + segment.getOffset()));
    elements += part.getType().getNumElements();
  }

  OpBuilder builder(parts.front());
  auto type = cast<RankedTensorType>(parts.front().getType());
  Shape shape(type.getShape());
  shape[0] = elements / (type.getNumElements() / shape[0]);
  SmallVector<Attribute> axes(parts.front().getAxes().getValue());
  axes[0] = builder.getStringAttr(llvm::join(rowAxes, "+"));
  auto merged = ParameterOp::create(builder, parts.front().getLoc(), llvm::join(partNames, "+"),
                                    type.clone(shape), builder.getArrayAttr(axes),
                                    builder.getArrayAttr(segments), nullptr, 0, nullptr, nullptr,
                                    parts.front().getTrainingAttr());
  for (ParameterOp part : parts)
    symbols.erase(part);
  symbols.insert(merged);
  return merged;
}

void merge(Siblings &siblings, ParameterOp weight, ParameterOp bias) {
  GraphBuilder b(siblings.front());
  b.setLoc(b.getFusedLoc(llvm::map_to_vector(siblings, [](MatmulOp op) { return op.getLoc(); })));
  auto use = [&](ParameterOp parameter) {
    return b(WeightOp::create(b, parameter.getType(), parameter.getSymName()));
  };
  Tensor rhs = use(weight);
  Tensor whole = matmul(b(siblings.front().getLhs()), rhs,
                        {.transposeRhs = true, .bias = bias ? use(bias) : Value()});
  auto widths = llvm::map_to_vector(siblings, [](MatmulOp op) { return shapeOf(op).back(); });
  for (auto [gemm, part] : llvm::zip_equal(siblings, whole.split(whole.rank() - 1, widths)))
    gemm.getResult().replaceAllUsesWith(part);
}

struct MergeProjections : impl::MergeProjectionsBase<MergeProjections> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    SymbolTable symbols(module);
    dist::Mesh mesh(module);
    auto shardingOf = [&](MatmulOp gemm) {
      return mesh.attributeOf(mesh.shardingFor(parameterBehind(gemm.getRhs(), symbols).getAxes()));
    };
    auto trainingOf = [&](Value operand) -> Attribute {
      return operand ? parameterBehind(operand, symbols).getTrainingAttr() : nullptr;
    };
    // A rank gets its share of each part of a split only where that has a weight to itself.
    auto isSharedByParts = [&](MatmulOp gemm) {
      return llvm::any_of(gemm->getUsers(), llvm::IsaPred<SplitOp>) &&
             !mesh.shardingOf(shardingOf(gemm)).dimensions.front().empty();
    };
    llvm::MapVector<std::tuple<Value, unsigned, Attribute, Attribute, Attribute>, Siblings> byInput;
    DenseMap<Attribute, size_t> uses;
    module.walk([&](Operation *op) {
      if (auto weight = dyn_cast<WeightOp>(op))
        uses[weight.getParameterAttr()] += weight->getResult(0).getNumUses();
      if (auto gemm = dyn_cast<MatmulOp>(op); gemm && isProjection(gemm) && !isSharedByParts(gemm))
        byInput[{gemm.getLhs(), gemm.getNumOperands(), shardingOf(gemm), trainingOf(gemm.getRhs()),
                 trainingOf(gemm.getBias())}]
            .push_back(gemm);
    });

    // The same siblings recur in each task. They merge if their parameters have no other use.
    llvm::MapVector<ArrayAttr, SmallVector<Siblings>> byParameters;
    for (Siblings &siblings : llvm::make_second_range(byInput))
      if (siblings.size() > 1)
        byParameters[parametersOf(siblings)].push_back(siblings);

    for (auto &[names, places] : byParameters) {
      if (!llvm::all_of(names, [&](Attribute name) { return uses[name] == places.size(); }))
        continue;
      size_t count = places.front().size();
      ParameterOp weight = stack(symbols, names.getValue().take_front(count));
      ParameterOp bias =
          names.size() > count ? stack(symbols, names.getValue().drop_front(count)) : nullptr;
      for (Siblings &siblings : places)
        merge(siblings, weight, bias);
    }
    for (auto task : module.getOps<func::FuncOp>())
      eraseUnused(task.front());
  }
};

} // namespace
} // namespace lfc::passes
