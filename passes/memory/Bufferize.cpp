#include "dialects/graph/GraphBuilder.h"
#include "passes/Passes.h"
#include "passes/memory/Placement.h"

#include <map>
#include <numeric>

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_BUFFERIZE
#include "passes/Passes.h.inc"

namespace {

int64_t bytesOf(ShapedType type) { return type.getNumElements() * elementBytes(type); }

/// The module's buffers: one for each state, and for each distinct input and table.
class Buffers {
public:
  explicit Buffers(ModuleOp module) : builder(OpBuilder::atBlockBegin(module.getBody())) {
    for (auto state : llvm::to_vector(module.getOps<StateOp>())) {
      exec::BufferOp buffer = declare(state, state.getSymName(), state.getKind(), state.getType());
      buffer.setOutput(state.getOutput());
      buffer.setPerAttr(state.getPerAttr());
      buffer.setCopies(state.getCopies());
    }
    // Tasks may take an input in different shapes, and its buffer has room for each.
    std::map<std::string, InputOp> byName;
    module.walk([&](InputOp input) {
      InputOp &largest = byName[nameOf(input)];
      if (!largest || bytesOf(largest.getType()) < bytesOf(input.getType()))
        largest = input;
    });
    for (auto &[name, input] : byName)
      inputs[name] = declareInput(input);
  }

  exec::BufferOp of(Operation *declaration) {
    if (auto input = dyn_cast<InputOp>(declaration))
      return inputs.at(nameOf(input));
    if (exec::BufferOp known = buffers.lookup(keyOf(declaration)))
      return known;
    auto table = cast<TableOp>(declaration);
    exec::BufferOp buffer =
        declare(table, "table." + std::to_string(tables++), MemoryKind::Other, table.getType());
    buffer.setValueAttr(table.getValue());
    return buffer;
  }

private:
  exec::BufferOp declareInput(InputOp input) {
    exec::BufferOp buffer = declare(input, nameOf(input), MemoryKind::Other, input.getType());
    buffer.setInput(suppliedName(input));
    buffer.setType(input.getType());
    buffer.setBatched(input.getAxes() || input.getSite() || input.getExtent());
    if (input.getName() == "extent")
      buffer.setExtentAttr(input.getExtentAttr());
    buffer.setStreamAttr(input.getStreamAttr());
    buffer.setSiteAttr(input.getSiteAttr());
    return buffer;
  }

  /// Another part of the runtime feeds the tasks that generate, so their inputs have names apart.
  static std::string suppliedName(InputOp input) {
    bool isCommon = llvm::is_contained({"extent", "random", "coordinates"}, input.getName());
    return (generates(input) && !isCommon ? "chunk." : "") + input.getName().str();
  }

  static std::string nameOf(InputOp input) {
    std::string name = "input." + suppliedName(input);
    if (input.getSite())
      return (name + "." + *input.getStream() + "." + *input.getSite()).str();
    if (input.getName() == "extent")
      return exec::extentInputName(input.getExtentAttr());
    return name;
  }

  static Attribute keyOf(Operation *op) { return op->getPropertiesAsAttribute(); }

  exec::BufferOp declare(Operation *op, StringRef name, MemoryKind kind, ShapedType type) {
    return buffers[keyOf(op)] =
               exec::BufferOp::create(builder, op->getLoc(), name, kind, bytesOf(type));
  }

  OpBuilder builder;
  DenseMap<Attribute, exec::BufferOp> buffers;
  llvm::StringMap<exec::BufferOp> inputs;
  int tables = 0;
};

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

/// By their structure. Layers are unrolled, so most fusions repeat, and each is compiled once.
using KernelTable = std::map<std::vector<uintptr_t>, exec::KernelOp>;

/// The kernel that runs `fusion` on these `exec.view`s. It may take the fusion's body.
exec::KernelOp kernelFor(FusionOp fusion, ValueRange inputs, ValueRange outputs,
                         KernelTable &kernels) {
  int64_t alignment = usefulAlignment;
  for (Value value : llvm::concat<Value>(inputs, outputs)) {
    auto view = value.getDefiningOp<exec::ViewOp>();
    if (view.getType().getRank() > 0) // a scalar is never part of a vector
      alignment = std::gcd(alignment, view.getOffset() / elementBytes(view.getType()));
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

/// Writes a task's commands into a new block.
class TaskLowering {
public:
  TaskLowering(MLIRContext *context, Block *block, const Placement &placement, Buffers &buffers,
               KernelTable &kernels)
      : b(context), placement(placement), buffers(buffers), kernels(kernels) {
    b.setInsertionPointToEnd(block);
  }

  LogicalResult lower(Operation *op) {
    b.setLoc(op->getLoc());
    fits = true;
    Operation *command =
        TypeSwitch<Operation *, Operation *>(op)
            .Case<FusionOp, MatmulOp, AttentionOp, AttentionGradOp, ScanOp, ScanGradOp, DeltaRuleOp,
                  DeltaRuleGradOp, ScatterAddOp, ScatterOp, DispatchOp, GroupedMatmulOp,
                  BatchMatmulOp, dist::CollectiveOp, dist::HandoverOp, dist::ExchangeOp,
                  dist::RepeatOp>([&](auto known) { return commandFor(known); })
            .Case([&](func::ReturnOp) { return func::ReturnOp::create(b); })
            .Default([](Operation *) { return nullptr; });
    if (command)
      command->setDiscardableAttrs(op->getDiscardableAttrDictionary());
    if (!fits)
      return op->emitOpError() << "needs its rows evenly spaced; this takes a graph.copy";
    if (auto repeat = dyn_cast_if_present<exec::RepeatOp>(command)) {
      OpBuilder::InsertionGuard guard(b);
      b.createBlock(&repeat.getCommands());
      for (Operation &inner : op->getRegion(0).front())
        if (failed(lower(&inner)))
          return failure();
    }
    return success();
  }

private:
  Value memoryOf(const Place &place) {
    Value &bytes = memories[place.memory];
    if (bytes)
      return bytes;
    if (auto filler = dyn_cast<Value>(place.memory))
      return bytes =
                 exec::AllocOp::create(b, MemRefType::get(bytesOf(typeOf(filler)), b.getI8Type()),
                                       MemoryKind::Activations, nullptr);
    exec::BufferOp buffer = buffers.of(cast<Operation *>(place.memory));
    return bytes = exec::AddressOp::create(b, MemRefType::get(buffer.getBytes(), b.getI8Type()),
                                           buffer.getSymName());
  }

  /// Equal views are one value, which is how a launch says that it works in place.
  Value view(Value value, ArrayRef<int64_t> shape) {
    Place place = placement.placeOf(value);
    std::optional<Layout> layout = place.layout.reshape(shape);
    fits &= layout.has_value();
    if (!layout)
      layout = Layout::dense(shape);
    MemRefLayoutAttrInterface strides;
    if (!layout->isDense())
      strides = StridedLayoutAttr::get(b.getContext(), 0, layout->strides);
    auto type = MemRefType::get(shape, typeOf(value).getElementType(), strides);
    // Commands after a repeat may use a view too.
    OpBuilder::InsertionGuard guard(b);
    if (auto repeat = dyn_cast<exec::RepeatOp>(b.getBlock()->getParentOp()))
      b.setInsertionPoint(repeat);
    Value memory = memoryOf(place);
    int64_t offset = layout->offset * elementBytes(type);
    Value &known = views[{memory, offset, type}];
    return known ? known : known = exec::ViewOp::create(b, type, memory, offset);
  }

  Value view(Value value) { return value ? view(value, shapeOf(value)) : nullptr; }
  Value matrix(Value value) {
    return view(value, {rowsOf(shapeOf(value)), columnsOf(shapeOf(value))});
  }
  SmallVector<Value> viewsOf(ValueRange values) {
    return llvm::map_to_vector(values, [&](Value value) { return view(value); });
  }

  /// It is waited for at once; overlap-collectives puts that off.
  Operation *communicate(auto op, ArrayRef<Value> ends, Value routes,
                         DenseI64ArrayAttr sources = {}, dist::OwnershipAttr ownership = {}) {
    auto start = exec::StartOp::create(b, b.getNoneType(), op.getKind(), ends[0], ends[1], routes,
                                       op.getChannel(), sources, ownership);
    exec::WaitOp::create(b, start);
    return start;
  }

  Operation *commandFor(FusionOp op) {
    SmallVector<Value> inputs = viewsOf(op.getInputs()), outputs = viewsOf(op.getOutputs());
    return exec::LaunchOp::create(b, kernelFor(op, inputs, outputs, kernels).getSymName(), inputs,
                                  outputs);
  }

  Operation *commandFor(MatmulOp op) {
    std::array views = {matrix(op.getLhs()), matrix(op.getRhs()), matrix(op), view(op.getBias())};
    SmallVector<Value> scales = viewsOf(op.getScales());
    return exec::GemmOp::create(b, views[0], views[1], views[2], views[3], op.getTransposeLhs(),
                                op.getTransposeRhs(), static_cast<bool>(op.getInit()), nullptr,
                                nullptr, nullptr, scales,
                                scales.empty() ? nullptr : op.getScalingAttr(), false, nullptr);
  }

  Operation *commandFor(BatchMatmulOp op) {
    auto views = viewsOf({op.getLhs(), op.getRhs(), op.getResult(), op.getAddend()});
    return exec::GemmOp::create(b, views[0], views[1], views[2], nullptr, op.getTransposeLhs(),
                                op.getTransposeRhs(), false, views[3], op.getScaleAttr(),
                                op.getAddendScaleAttr(), ValueRange(), nullptr, op.getSymmetric(),
                                nullptr);
  }

  Operation *commandFor(dist::HandoverOp op) {
    auto row = [&](Value value) { return view(value, {1, typeOf(value).getNumElements()}); };
    return communicate(op, {row(op.getInput()), row(op.getResult())}, nullptr, {},
                       op.getOwnership());
  }

  Operation *commandFor(AttentionOp op) {
    auto views = viewsOf({op.getQuery(), op.getKey(), op.getValue(), op.getOutput(), op.getLse(),
                          op.getRandom(), op.getOrigin(), op.getSpans()});
    return exec::AttentionOp::create(b, views[0], views[1], views[2], views[3], views[4], views[5],
                                     views[6], views[7], op.getSettings(), nullptr);
  }

  Operation *commandFor(AttentionGradOp op) {
    auto views = viewsOf({op.getQuery(), op.getKey(), op.getValue(), op.getOutput(), op.getLse(),
                          op.getDOutput(), op.getDQuery(), op.getDKey(), op.getDValue(),
                          op.getRandom(), op.getOrigin(), op.getSpans()});
    return exec::AttentionGradOp::create(b, views[0], views[1], views[2], views[3], views[4],
                                         views[5], views[6], views[7], views[8], views[9],
                                         views[10], views[11], op.getSettings(), nullptr);
  }

  Operation *commandFor(ScanOp op) { return scanFor(op, op.getScales(), false); }
  Operation *commandFor(DeltaRuleOp op) { return scanFor(op, op.getBeta(), true); }
  Operation *commandFor(ScanGradOp op) { return scanGradFor(op, op.getScales(), false); }
  Operation *commandFor(DeltaRuleGradOp op) { return scanGradFor(op, op.getBeta(), true); }

  template <typename Op>
  Operation *scanFor(Op op, ValueRange scales, bool isDelta) {
    auto views = viewsOf({op.getQuery(), op.getKey(), op.getValue(), op.getLogDecay(),
                          op.getPositions(), op.getCount(), op.getOutput()});
    return exec::ScanOp::create(b, views[0], views[1], views[2], views[3], viewsOf(scales),
                                views[4], views[5], views[6], nullptr, op.getChunkAttr(),
                                isDelta ? b.getUnitAttr() : nullptr);
  }

  template <typename Op>
  Operation *scanGradFor(Op op, ValueRange ownScales, bool isDelta) {
    auto views = viewsOf({op.getQuery(), op.getKey(), op.getValue(), op.getLogDecay(),
                          op.getPositions(), op.getCount(), op.getDOutput()});
    auto scales = viewsOf(ownScales), results = viewsOf(op.getResults());
    return exec::ScanGradOp::create(b, views[0], views[1], views[2], views[3], scales, views[4],
                                    views[5], views[6], results[0], results[1], results[2],
                                    results[3], ArrayRef(results).drop_front(4), nullptr,
                                    op.getChunkAttr(), isDelta ? b.getUnitAttr() : nullptr);
  }

  Operation *commandFor(ScatterAddOp op) {
    std::array views = {matrix(op.getRows()),
                        view(op.getIds(), op.getIds().getType().getNumElements()), view(op)};
    return exec::ScatterAddOp::create(b, views[0], views[1], views[2], op.getSkippedIdAttr());
  }

  Operation *commandFor(ScatterOp op) {
    return exec::ScatterOp::create(b, TypeRange(),
                                   viewsOf({op.getRows(), op.getIds(), op.getResult()}));
  }

  Operation *commandFor(DispatchOp op) {
    auto views =
        viewsOf({op.getIds(), op.getPairs(), op.getTokens(), op.getPlaces(), op.getOffsets()});
    return exec::DispatchOp::create(b, TypeRange(), views);
  }

  Operation *commandFor(GroupedMatmulOp op) {
    auto matrices = [&](Value value) {
      ArrayRef<int64_t> shape = shapeOf(value);
      return shape.size() == 2 ? view(value)
                               : view(value, {shape[0], rowsOf(shape.drop_front()), shape.back()});
    };
    std::array views = {view(op.getLhs()), matrices(op.getRhs()), view(op.getOffsets()),
                        matrices(op)};
    return exec::GroupedGemmOp::create(b, views[0], views[1], views[2], views[3],
                                       op.getTransposeRhs(), op.getSumsRows(),
                                       static_cast<bool>(op.getInit()), op.getMeanRowsAttr(),
                                       viewsOf(op.getScales()), nullptr, false);
  }

  Operation *commandFor(dist::CollectiveOp op) {
    fits &= op.getKind() != dist::CollectiveKind::AllToAll || op.getJoined() == op.getDealt();
    int64_t rows = rowsBefore(shapeOf(op), std::max(op.getJoined(), op.getDealt()));
    auto runs = [&](Value value) {
      return view(value, {rows, typeOf(value).getNumElements() / rows});
    };
    return communicate(op, {runs(op.getInput()), runs(op.getResult())}, nullptr,
                       op.getSourcesAttr());
  }

  Operation *commandFor(dist::ExchangeOp op) {
    auto views = viewsOf({op.getInput(), op.getResult(), op.getRoutes()});
    return communicate(op, views, views[2]);
  }

  Operation *commandFor(dist::RepeatOp op) {
    auto views = viewsOf({op.getRoutes(), op.getBody().getArguments().back()});
    return exec::RepeatOp::create(b, views[0], views[1]);
  }

  GraphBuilder b;
  const Placement &placement;
  Buffers &buffers;
  KernelTable &kernels;
  DenseMap<decltype(Place::memory), Value> memories;
  DenseMap<std::tuple<Value, int64_t, Type>, Value> views;
  bool fits = true; ///< whether every view of the current op could be expressed by strides
};

void lowerGroup(GroupOp group, const SymbolTable &symbols) {
  bool isBf16 = symbols.lookup<StateOp>(group.getMasters()).getType().getElementType().isBF16();
  OpBuilder builder(group);
  exec::BucketOp::create(
      builder, group.getLoc(), group.getSymName(), group.getLength(), group.getShards(),
      group.getShards() > 1 ? group.getSummed() : builder.getArrayAttr({}), group.getRanks(),
      group.getMasters(), group.getOptimizer().value_or(builder.getDictionaryAttr({})),
      group.getSummed(), group.getDecayed(), group.getTrainingAttr(), isBf16, group.getScalesAttr(),
      group.getPacked());
}

void lowerParameter(ParameterOp parameter) {
  OpBuilder builder(parameter);
  for (auto segment : parameter.getSegments().getAsRange<SegmentAttr>())
    exec::ParameterOp::create(builder, parameter.getLoc(),
                              segment.withOffset(parameter.getOffset() + segment.getOffset()),
                              parameter.getGroupAttr());
}

struct Bufferize : impl::BufferizeBase<Bufferize> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    SymbolTable symbols(module);
    Buffers buffers(module);
    KernelTable kernels;
    for (auto task : module.getOps<func::FuncOp>()) {
      FailureOr<Placement> placement = Placement::of(task, symbols);
      if (failed(placement))
        return signalPassFailure();
      Block &old = task.front();
      TaskLowering lowering(&getContext(), &task.getBody().emplaceBlock(), *placement, buffers,
                            kernels);
      for (Operation &op : old)
        if (failed(lowering.lower(&op)))
          return signalPassFailure();
      old.erase();
    }

    for (auto group : module.getOps<GroupOp>())
      lowerGroup(group, symbols);
    for (auto parameter : module.getOps<ParameterOp>())
      if (parameter.getGroupAttr())
        lowerParameter(parameter);
    for (Operation &op : llvm::make_early_inc_range(module.getOps()))
      if (isa<ParameterOp, GroupOp, StateOp>(op))
        op.erase();
  }
};

} // namespace
} // namespace lfc::passes
