#include "codegen/ArtifactWriter.h"

#include "codegen/AssignLibraries.h"
#include "codegen/KernelLibrary.h"

#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/Endian.h"
#include "llvm/Support/xxhash.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

static_assert(static_cast<unsigned>(schema::InputKind::MAX) == graph::getMaxEnumValForInputKind() &&
                  static_cast<unsigned>(schema::OutputKind::MAX) ==
                      graph::getMaxEnumValForOutputKind(),
              "the dialect's inputs and outputs are numbered as the schema's");

template <typename Table>
Table &append(std::vector<std::unique_ptr<Table>> &tables) {
  return *tables.emplace_back(std::make_unique<Table>());
}

/// The arithmetic of a library command that the model itself asks for.
double modelFlops(Operation *command) {
  if (graph::phaseOf(command) == graph::Phase::Recompute)
    return 0;
  auto attention = [](auto op) {
    auto length = static_cast<double>(graph::shapeOf(op.getQuery())[1]);
    double reach = op.getSettings().getWindow() > 0 ? op.getSettings().getWindow() : length;
    double keys = op.getSettings().getCausal() ? reach * (1 - reach / (2 * length)) : length;
    return 4 * keys * op.getQuery().getType().getNumElements();
  };
  return TypeSwitch<Operation *, double>(command)
      .Case([](exec::GemmOp op) {
        return 2.0 * op.getA().getType().getNumElements() * op.getC().getType().getDimSize(1);
      })
      .Case([&](exec::AttentionOp op) { return attention(op); })
      .Case([&](exec::AttentionGradOp op) { return 2 * attention(op); })
      .Default([](Operation *) { return 0.0; });
}

class Writer {
public:
  Writer(ModuleOp program, const Target &target, schema::ArtifactT &artifact)
      : program(program), target(target), artifact(artifact), symbols(program),
        kernels(program, target) {}

  LogicalResult write() {
    writeTarget();
    writeMemory();
    llvm::for_each(program.getOps<exec::ParameterOp>(), [&](auto op) { writeParameter(op); });
    llvm::for_each(program.getOps<func::FuncOp>(), [&](auto task) { writeTask(task); });
    llvm::for_each(program.getOps<exec::EntryOp>(), [&](auto entry) { writeEntry(entry); });
    for (const KernelLibrary::Kernel &kernel : kernels.getKernels()) {
      schema::KernelT &record = append(artifact.kernels);
      record.name = kernel.name;
      record.grid = kernel.grid;
      record.block = kernel.block;
      record.argument_bytes = kernel.argumentBytes;
    }
    FailureOr<std::string> code = std::move(kernels).compile();
    if (failed(code))
      return failure();
    append(artifact.modules).code.assign(code->begin(), code->end());
    return success();
  }

private:
  void writeTarget() {
    artifact.target = std::make_unique<schema::TargetT>();
    schema::TargetT &record = *artifact.target;
    record.name = target.name;
    if (target.host) {
      record.architecture = target.host->architecture;
      record.features = target.host->features;
    } else {
      record.device = schema::DeviceKind::Cuda;
      record.architecture = target.gpu->chip;
      record.peak_flops =
          artifact.precision == "f32" ? target.gpu->peakF32Flops : target.gpu->peakBf16Flops;
    }
    if (auto fallbacks = program->getAttrOfType<ArrayAttr>(fallbacksAttribute))
      for (StringRef sentence : fallbacks.getAsValueRange<StringAttr>())
        artifact.fallbacks.push_back(sentence.str());
  }

  void writeMemory() {
    exec::MemoryUse use = exec::memoryUseOf(program);
    artifact.arena_bytes = use.arenaBytes;
    for (auto [kind, bytes] : llvm::enumerate(use.byKind)) {
      schema::MemoryUseT &record = append(artifact.memory);
      record.kind = stringifyMemoryKind(static_cast<graph::MemoryKind>(kind));
      record.bytes = bytes;
    }

    int64_t inputEnd = 0;
    for (auto buffer : program.getOps<exec::BufferOp>()) {
      int64_t offset = *buffer.getOffset();
      if (buffer.getInput()) {
        schema::InputT &input = append(artifact.inputs);
        input.kind = static_cast<schema::InputKind>(*buffer.getInput());
        input.range = std::make_unique<schema::Range>(offset, buffer.getBytes());
        input.stream = buffer.getStream().value_or("");
        input.site = buffer.getSite().value_or("");
        inputEnd = std::max(inputEnd, offset + buffer.getBytes());
      } else if (buffer.getOutput()) {
        schema::OutputT &output = append(artifact.outputs);
        output.kind = static_cast<schema::OutputKind>(*buffer.getOutput());
        output.offset = offset;
      } else if (buffer.getValue()) {
        auto values = llvm::to_vector(buffer.getValue()->getValues<float>());
        schema::ConstantT &constant = append(artifact.constants);
        constant.offset = offset;
        constant.data.resize(buffer.getBytes());
        std::memcpy(constant.data.data(), values.data(), constant.data.size());
      }
    }
    artifact.input_block = std::make_unique<schema::Range>(0, inputEnd);
  }

  void writeParameter(exec::ParameterOp op) {
    graph::SegmentAttr segment = op.getSegment();
    auto offsetIn = [&](Attribute buffer) {
      return bufferOffset(cast<FlatSymbolRefAttr>(buffer)) + segment.getOffset() * sizeof(float);
    };
    schema::ParameterT &record = append(artifact.model->parameters);
    record.name = segment.getName().str();
    record.shape = segment.getShape().asArrayRef().vec();
    record.master = offsetIn(op.getMastersAttr());
    for (NamedAttribute named : op.getOptimizer()) {
      schema::OptimizerStateT &state = append(record.state);
      state.name = named.getName().str();
      state.offset = offsetIn(named.getValue());
    }
    if (segment.getAliases())
      for (StringRef alias : segment.getAliases().getAsValueRange<StringAttr>())
        record.aliases.push_back(alias.str());
  }

  void writeTask(func::FuncOp task) {
    taskNumbers[task.getName()] = artifact.tasks.size();
    schema::TaskT &record = append(artifact.tasks);
    record.name = task.getName();
    double &flops = taskFlops.emplace_back();
    for (Operation &op : task.getOps()) {
      if (!exec::isCommand(&op))
        continue;
      flops += modelFlops(&op);
      auto add = [&](auto operation) {
        schema::CommandT &command = append(record.commands);
        command.location = locationNumber(op.getLoc());
        command.operation.Set(std::move(operation));
      };
      if (std::optional<KernelLibrary::Call> call = kernels.callFor(&op))
        for (uint32_t kernel : call->kernels)
          add(launch(kernel, call->arguments));
      else
        TypeSwitch<Operation *>(&op).Case<exec::GemmOp, exec::AttentionOp, exec::AttentionGradOp>(
            [&](auto known) { add(libraryCall(known)); });
    }
  }

  void writeEntry(exec::EntryOp entry) {
    schema::EntryT &record = append(artifact.entries);
    record.name = entry.getName();
    for (auto [task, microBatch] : llvm::zip_equal(entry.getTasks(), entry.getMicroBatches())) {
      uint32_t number = taskNumbers.at(cast<FlatSymbolRefAttr>(task).getValue());
      record.invocations.emplace_back(number, microBatch);
      if (record.name == "train")
        artifact.step_flops += taskFlops[number];
    }
  }

  schema::LaunchT launch(uint32_t kernel, ArrayRef<Value> arguments) {
    schema::LaunchT record;
    record.kernel = kernel;
    for (Value argument : arguments)
      record.arguments.push_back(offsetOf(argument));
    return record;
  }

  schema::GemmT libraryCall(exec::GemmOp op) {
    schema::GemmT record;
    record.a = view(op.getA());
    record.b = view(op.getB());
    record.c = view(op.getC());
    record.bias = view(op.getBias());
    record.transpose_a = op.getTransposeA();
    record.transpose_b = op.getTransposeB();
    record.accumulate = op.getAccumulate();
    record.workspace = range(op.getWorkspace());
    return record;
  }

  template <typename Op>
  schema::AttentionT attention(Op op) {
    graph::AttentionAttr settings = op.getSettings();
    schema::AttentionT record;
    record.q = view(op.getQuery());
    record.k = view(op.getKey());
    record.v = view(op.getValue());
    record.out = view(op.getOutput());
    record.lse = view(op.getLse());
    record.scale = settings.getScale().getValue().convertToFloat();
    record.causal = settings.getCausal();
    record.window = settings.getWindow();
    record.dropout = settings.getDropout() ? settings.getDropout().getValue().convertToFloat() : 0;
    record.random = range(op.getRandom());
    record.workspace = range(op.getWorkspace());
    return record;
  }

  schema::AttentionT libraryCall(exec::AttentionOp op) { return attention(op); }

  schema::AttentionGradT libraryCall(exec::AttentionGradOp op) {
    schema::AttentionGradT record;
    record.forward = std::make_unique<schema::AttentionT>(attention(op));
    record.d_out = view(op.getDOutput());
    record.dq = view(op.getDQuery());
    record.dk = view(op.getDKey());
    record.dv = view(op.getDValue());
    return record;
  }

  uint64_t bufferOffset(FlatSymbolRefAttr name) const {
    return *symbols.lookup<exec::BufferOp>(name.getAttr()).getOffset();
  }

  uint64_t offsetOf(Value memory) const {
    if (auto view = memory.getDefiningOp<exec::ViewOp>())
      return offsetOf(view.getBase()) + view.getOffset();
    if (auto address = memory.getDefiningOp<exec::AddressOp>())
      return bufferOffset(address.getBufferAttr());
    return *memory.getDefiningOp<exec::AllocOp>().getOffset();
  }

  std::unique_ptr<schema::ViewT> view(TypedValue<MemRefType> value) const {
    if (!value)
      return nullptr;
    auto record = std::make_unique<schema::ViewT>();
    record->offset = offsetOf(value);
    record->type = value.getType().getElementType().isBF16() ? schema::ElementType::BF16
                                                             : schema::ElementType::F32;
    record->shape = value.getType().getShape().vec();
    llvm::append_range(record->strides, value.getType().getStridesAndOffset().first);
    return record;
  }

  std::unique_ptr<schema::Range> range(TypedValue<MemRefType> value) const {
    if (!value)
      return nullptr;
    MemRefType type = value.getType();
    return std::make_unique<schema::Range>(offsetOf(value), type.getNumElements() *
                                                                type.getElementTypeBitWidth() / 8);
  }

  uint32_t locationNumber(Location location) {
    auto [entry, isNew] = locationNumbers.try_emplace(location, artifact.locations.size());
    if (isNew) {
      SmallVector<StringRef> names;
      location->walk([&](Location part) {
        if (auto name = dyn_cast<NameLoc>(part))
          names.push_back(name.getName());
        return WalkResult::advance();
      });
      artifact.locations.push_back(llvm::join(names, " + "));
    }
    return entry->second;
  }

  ModuleOp program;
  const Target &target;
  schema::ArtifactT &artifact;
  SymbolTable symbols;
  KernelLibrary kernels;
  DenseMap<StringRef, uint32_t> taskNumbers;
  SmallVector<double> taskFlops;
  DenseMap<Location, uint32_t> locationNumbers;
};

} // namespace

FailureOr<std::string> writeArtifact(ModuleOp program, const Target &target,
                                     schema::ArtifactT artifact) {
  artifact.format_version = static_cast<uint32_t>(schema::FormatVersion::Current);
  if (failed(Writer(program, target, artifact).write()))
    return failure();
  flatbuffers::FlatBufferBuilder builder;
  FinishArtifactBuffer(builder, schema::Artifact::Pack(builder, &artifact));
  ArrayRef<uint8_t> body(builder.GetBufferPointer(), builder.GetSize());
  std::array<char, 8> checksum;
  llvm::support::endian::write64le(checksum.data(), llvm::xxh3_64bits(body));
  return llvm::toStringRef(body).str().append(checksum.data(), checksum.size());
}

} // namespace lfc::codegen
