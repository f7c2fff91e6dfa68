#include "codegen/artifact/ProgramWriter.h"

#include "codegen/artifact/Replacers.h"
#include "codegen/artifact/Work.h"
#include "runtime/artifact/Symmetric.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

static_assert(static_cast<unsigned>(schema::Action::MAX) == exec::getMaxEnumValForAction() &&
                  static_cast<unsigned>(schema::CollectiveKind::MAX) ==
                      dist::getMaxEnumValForCollectiveKind(),
              "the dialects' actions and collectives are numbered as the schema's");
static_assert(static_cast<unsigned>(schema::Scaling::MAX) == graph::getMaxEnumValForScaling() &&
              static_cast<int64_t>(schema::HostMemory::Base) == exec::hostBase);

bool isForSecondMicroBatch(Operation *command) {
  return llvm::any_of(exec::accessesOf(command), [](const exec::Access &access) {
    auto address = access.base.getDefiningOp<exec::AddressOp>();
    return address && address.getSecond();
  });
}

class ProgramWriter {
public:
  ProgramWriter(ModuleOp module, KernelLibrary &kernels, schema::ArtifactT &artifact, bool isToRun)
      : mesh(module), symbols(module), kernels(kernels), artifact(artifact), isToRun(isToRun) {}

  void write(const exec::Program &program, int64_t rank) {
    schema::ProgramT &record = append(artifact.programs);
    kindsWithTrial.clear();
    for (func::FuncOp task : program.tasks) {
      numbers[task] = record.tasks.size();
      writeTask(task, append(record.tasks));
    }
    for (exec::TransferOp op : program.transfers) {
      numbers[op] = record.transfers.size();
      schema::TransferT &transfer = append(record.transfers);
      exec::BufferOp end = buffer(op.getEnd(rank));
      transfer.channel = channelNumber(op.getChannel());
      transfer.range = std::make_unique<schema::Range>(*end.getOffset(), end.getBytes());
    }
    for (exec::EntryOp entry : program.entries)
      writeEntry(entry, append(record.entries));
    writeMemory(
        program, symbols, commandNumbers,
        [this](Location location) { return locationNumber(location); }, record);
  }

  void finish() {
    artifact.step_flops = total.all;
    artifact.attention_flops = total.attention;
    artifact.target_flops = total.ofTargets;
    artifact.batching->skipped_share = total.matmuls > 0 ? total.limitedMatmuls / total.matmuls : 0;
  }

private:
  /// Those that serve the model.
  struct Flops {
    double all = 0, attention = 0, ofTargets = 0, matmuls = 0, limitedMatmuls = 0;

    void add(Operation *command) {
      double own = flopsOf(command);
      graph::ExtentAttr extent = graph::extentOf(command);
      all += own;
      attention += isa<exec::AttentionOp, exec::AttentionGradOp>(command) ? own : 0;
      ofTargets += extent && extent.getName() == "targets" ? own : 0;
      matmuls += isa<exec::GemmOp>(command) ? own : 0;
      limitedMatmuls += isa<exec::GemmOp>(command) && extent ? own : 0;
    }

    void add(const Flops &task, double times) {
      for (auto part : {&Flops::all, &Flops::attention, &Flops::ofTargets, &Flops::matmuls,
                        &Flops::limitedMatmuls})
        this->*part += task.*part * times;
    }
  };

  void writeTask(func::FuncOp task, schema::TaskT &record) {
    record.name = task.getName();
    if (auto stage = task->getAttrOfType<IntegerAttr>(dist::stageKey))
      record.stage = stage.getInt();
    if (auto parts = task->getAttrOfType<StringAttr>(dist::partsKey))
      record.parts = parts.str();
    if (auto lead = task->getAttrOfType<IntegerAttr>(dist::leadKey)) {
      record.lead = static_cast<int32_t>(lead.getInt());
      record.second_stage = task->getAttrOfType<IntegerAttr>(dist::secondStageKey).getInt();
      record.second_parts = task->getAttrOfType<StringAttr>(dist::secondPartsKey).str();
    }
    routesNumbers.clear();
    filledShare = filledShareOf(task);
    writeCommands(task.front(), record);

    SmallVector<Operation *> commands = exec::commandsOf(task);
    size_t end = record.commands.size();
    std::vector<int64_t> live = exec::liveBytesOf(exec::lifetimesOf(task), commands.size());
    for (auto [command, bytes] : llvm::reverse(llvm::zip_equal(commands, live))) {
      for (; end > commandNumbers.at(command); --end)
        record.commands[end - 1]->live_bytes = bytes;
      for (Operation *part : exec::partsOf(command))
        if (servesModel(part))
          flops[task].add(part);
    }
  }

  void writeCommands(Block &block, schema::TaskT &record) {
    for (Operation &op : block) {
      if (!exec::isCommand(&op))
        continue;
      commandNumbers[&op] = record.commands.size();
      bool isWrapped = isa<exec::ReplaceableOp>(op.getParentOp());
      bool second = isForSecondMicroBatch(isWrapped ? op.getParentOp() : &op);
      auto add = [&](auto operation, double share = 1) {
        schema::CommandT &command = append(record.commands);
        command.location = locationNumber(op.getLoc());
        command.second = second;
        command.flops = share * flopsOf(&op);
        // A GPU's library computes all of it.
        if constexpr (std::is_same_v<decltype(operation), schema::GemmT>)
          if (operation.symmetric && artifact.target->device == schema::DeviceKind::Host)
            command.flops *= schema::symmetricShare(operation.c->shape.back());
        command.bytes = std::llround(share * bytesMovedBy(&op, symbols, filledShare));
        command.phase = static_cast<schema::Phase>(graph::phaseOf(&op));
        // Of our own kernels only a fusion stops early.
        if (!std::is_same_v<decltype(operation), schema::LaunchT> || isa<exec::LaunchOp>(op))
          command.extent = extentNumber(graph::extentOf(&op), artifact);
        command.operation.Set(std::move(operation));
      };
      auto repeat = dyn_cast<exec::RepeatOp>(op);
      auto start = repeat ? *repeat.getOps<exec::StartOp>().begin() : dyn_cast<exec::StartOp>(op);
      if (start && start.getRoutes() &&
          routesNumbers.try_emplace(start.getRoutes(), record.commands.size()).second)
        add(routesOf(start));
      if (start || isa<exec::CopyOp>(op))
        numbers[&op] = record.commands.size();

      if (repeat) {
        add(schema::RepeatT());
        schema::RepeatT &own = *record.commands.back()->operation.AsRepeat();
        own.routes = routesNumbers.at(repeat.getRoutes());
        own.round = range(repeat.getRound());
        writeCommands(*repeat.getBody(), record);
        own.commands = record.commands.size() - numbers.at(&op) - 1;
      } else if (auto wrapper = dyn_cast<exec::ReplaceableOp>(op)) {
        writeCommands(*wrapper.getBody(), record);
      } else if (std::optional<KernelLibrary::Call> call = kernels.callFor(&op)) {
        schema::LaunchT launch;
        for (Value argument : call->arguments)
          launch.arguments.push_back(offsetOf(argument));
        for (uint32_t kernel : call->kernels) {
          launch.kernel = kernel;
          add(launch, 1.0 / call->kernels.size());
        }
      } else {
        TypeSwitch<Operation *>(&op)
            .Case<exec::GemmOp, exec::GroupedGemmOp, exec::AttentionOp, exec::AttentionGradOp,
                  exec::StartOp, exec::CopyOp, exec::WaitOp>(
                [&](auto known) { add(libraryCall(known)); });
      }
      if (exec::replacementOf(&op) != exec::Replacement::None) {
        uint32_t first = commandNumbers.at(&op);
        record.commands[first]->replacement = replacement(&op, record.commands.size() - first);
      }
    }
  }

  std::unique_ptr<schema::ReplacementT> replacement(Operation *command, uint32_t commands) {
    auto record = std::make_unique<schema::ReplacementT>();
    auto wrapper = dyn_cast<exec::ReplaceableOp>(command);
    Attribute family = attentionFamilyOf(command);
    record->commands = commands;
    record->preferred = exec::replacementOf(command) == exec::Replacement::Preferred;
    record->name =
        wrapper ? "fused " + wrapper.getKind().str() : command->getName().stripDialect().str();
    record->is_attention = family || isa<exec::ScanOp, exec::ScanGradOp>(command);
    Offer offer = bidFor(kernels.requestFor(command)).offer;
    record->flops =
        offer.flopShare * llvm::sum_of(llvm::map_range(exec::partsOf(command), flopsOf));
    record->bytes = bytesMovedByReplacement(command, symbols, filledShare) + offer.extraBytes;
    record->extent = extentNumber(graph::extentOf(command), artifact);
    if (!isToRun)
      return record;

    const KernelLibrary::ReplacementKind &kind = kernels.replacementFor(command);
    record->kind = kind.number;
    record->family =
        family ? familyNumbers.try_emplace(family, kind.number).first->second : kind.number;
    std::optional<uint64_t> extentOffset;
    if (graph::ExtentAttr extent = graph::extentOf(command))
      extentOffset = symbols.lookup<exec::BufferOp>(exec::extentInputName(extent)).getOffset();
    SmallVector<Value> operands = distinctOperandsOf(command);
    for (const KernelLibrary::Steps &steps : kind.choices) {
      schema::LaunchesT &choice = append(record->choices);
      for (const KernelLibrary::Step &step : steps) {
        schema::LaunchT &launch = append(choice.launches);
        launch.kernel = step.kernel;
        for (size_t place : step.arguments)
          launch.arguments.push_back(offsetOf(operands[place]));
        if (step.takesExtent)
          launch.arguments.push_back(extentOffset.value());
      }
    }
    if (kindsWithTrial.insert(kind.number).second)
      record->trial = std::make_unique<schema::TrialT>(trialOf(
          command, *kind.replacer, symbols, [this](Value each) { return offsetOf(each); },
          extentOffset));
    return record;
  }

  void writeEntry(exec::EntryOp entry, schema::EntryT &record) {
    record.name = entry.getName();
    for (auto step : entry.getOps<exec::StepOp>()) {
      Operation *subject = symbols.lookup(step.getSubjectAttr().getAttr());
      record.invocations.emplace_back(static_cast<schema::Action>(step.getAction()),
                                      numbers.at(subject), step.getMicroBatch());
      if (record.name == "train")
        total.add(flops.lookup(subject), mesh.sizeOf(mesh.stageAxes()));
      uint64_t &least = artifact.batching->least_micro_batches;
      if (subject->hasAttr(dist::leadKey)) // neither micro-batch can go without the other
        least = UINT32_MAX;
      else if (subject->hasAttr(dist::closesKey))
        least = std::max<uint64_t>(least, 2);
    }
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
    record.addend = view(op.getAddend());
    record.symmetric = op.getSymmetric();
    record.scale = op.getScale().value_or(APFloat(1.0F)).convertToFloat();
    record.addend_scale = op.getAddendScale().value_or(APFloat(1.0F)).convertToFloat();
    record.workspace = range(op.getWorkspace());
    record.scales = scales(op.getScales(), op.getScaling().value_or(graph::Scaling::Tensor));
    return record;
  }

  schema::GroupedGemmT libraryCall(exec::GroupedGemmOp op) {
    schema::GroupedGemmT record;
    record.a = view(op.getA());
    record.b = view(op.getB());
    record.c = view(op.getC());
    record.offsets = range(op.getOffsets());
    record.transpose_b = op.getTransposeB();
    record.sums_rows = op.getSumsRows();
    record.scales = scales(op.getScales(), graph::Scaling::Squares);
    record.accumulate = op.getAccumulate();
    record.workspace = range(op.getWorkspace());
    return record;
  }

  /// Of an attention, or the part of its gradient's that is the same.
  schema::AttentionT attention(auto op) {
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
    record.chunk = settings.getChunk();
    record.dropout = settings.getDropout() ? settings.getDropout().getValue().convertToFloat() : 0;
    record.random = range(op.getRandom());
    record.workspace = range(op.getWorkspace());
    record.origin = range(op.getOrigin());
    record.spans = range(op.getSpans());
    record.cached = op.getOrigin() && op.getOrigin().getType().getRank() == 2;
    record.whole_heads = settings.getWholeHeads();
    record.whole_length = settings.getWholeLength();
    record.softcap = settings.getSoftcap() ? settings.getSoftcap().getValue().convertToFloat() : 0;
    record.alibi = settings.getAlibi();
    record.longest = settings.getLongest();
    if (op.getSpans())
      record.span_words = graph::shapeOf(op.getSpans()).back();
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

  schema::CollectiveT libraryCall(exec::StartOp op) {
    schema::CollectiveT record;
    record.kind = static_cast<schema::CollectiveKind>(op.getKind());
    record.channel = channelNumber(op.getChannel());
    record.type = elementTypeOf(op.getSource().getType());
    record.source = range(op.getSource());
    record.target = range(op.getTarget());
    if (op.getRoutes())
      record.routes = routesNumbers.at(op.getRoutes());
    else
      record.rows = op.getSource().getType().getDimSize(0);
    record.sources = narrowed(op.getSources().value_or(ArrayRef<int64_t>()));
    if (dist::OwnershipAttr ownership = op.getOwnershipAttr()) {
      record.ownership = std::make_unique<schema::OwnershipT>();
      record.ownership->parts = ownership.getParts();
      record.ownership->shards = ownership.getShards();
      for (dist::RunAttr run : ownership.getRuns())
        record.ownership->runs.emplace_back(run.getShardOffset(), run.getShardLength(),
                                            run.getStart(), run.getCount(), run.getOwner(),
                                            run.getPlace(), run.getStride());
    }
    return record;
  }

  schema::RoutesT routesOf(exec::StartOp op) {
    schema::RoutesT record;
    record.channel = channelNumber(op.getChannel());
    record.offsets = range(op.getRoutes());
    record.rows = op.getSource().getType().getDimSize(0);
    record.capacity = op.getTarget().getType().getDimSize(0);
    if (op.getKind() == dist::CollectiveKind::FromExperts)
      std::swap(record.rows, record.capacity);
    return record;
  }

  schema::CopyT libraryCall(exec::CopyOp op) const {
    schema::CopyT record;
    record.source = range(op.getSource());
    record.target = range(op.getTarget());
    return record;
  }

  schema::WaitT libraryCall(exec::WaitOp op) const {
    schema::WaitT record;
    record.command = numbers.at(op.getAwaited());
    return record;
  }

  exec::BufferOp buffer(FlatSymbolRefAttr name) const {
    return symbols.lookup<exec::BufferOp>(name.getAttr());
  }

  uint64_t offsetOf(Value memory) const {
    if (auto view = memory.getDefiningOp<exec::ViewOp>())
      return offsetOf(view.getBase()) + view.getOffset();
    if (auto address = memory.getDefiningOp<exec::AddressOp>())
      return *buffer(address.getBufferAttr()).getOffset();
    return *memory.getDefiningOp<exec::AllocOp>().getOffset();
  }

  std::unique_ptr<schema::ViewT> view(TypedValue<MemRefType> value) const {
    if (!value)
      return nullptr;
    auto record = std::make_unique<schema::ViewT>();
    record->offset = offsetOf(value);
    record->type = elementTypeOf(value.getType());
    record->shape = value.getType().getShape().vec();
    llvm::append_range(record->strides, value.getType().getStridesAndOffset().first);
    return record;
  }

  std::unique_ptr<schema::Range> range(TypedValue<MemRefType> value) const {
    if (!value)
      return nullptr;
    MemRefType type = value.getType();
    return std::make_unique<schema::Range>(offsetOf(value),
                                           type.getNumElements() * graph::elementBytes(type));
  }

  std::unique_ptr<schema::ScalesT> scales(ValueRange views, graph::Scaling scaling) const {
    if (views.empty())
      return nullptr;
    auto record = std::make_unique<schema::ScalesT>();
    record->a = range(cast<TypedValue<MemRefType>>(views[0]));
    record->b = range(cast<TypedValue<MemRefType>>(views[1]));
    record->scaling = static_cast<schema::Scaling>(scaling);
    return record;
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

  uint32_t channelNumber(dist::ChannelAttr channel) {
    auto [entry, isNew] = channelNumbers.try_emplace(channel, artifact.channels.size());
    if (isNew) {
      auto axes = llvm::to_vector(channel.getAxes().getAsValueRange<StringAttr>());
      if (!channel.getRanks().empty())
        axes.insert(axes.begin(), "pp");
      schema::ChannelT &record = append(artifact.channels);
      record.name = channel.getCarries().str() + " over " + llvm::join(axes, ", ");
      record.axes = narrowed(mesh.axesOf(channel.getAxes()));
      record.pipeline_ranks = narrowed(channel.getRanks());
    }
    return entry->second;
  }

  const dist::Mesh mesh;
  const SymbolTable symbols;
  KernelLibrary &kernels;
  schema::ArtifactT &artifact;
  bool isToRun;
  /// Of replacements: those of the current program, and the first kind of each attention's family.
  DenseSet<uint32_t> kindsWithTrial;
  DenseMap<Attribute, uint32_t> familyNumbers;
  /// Of tasks and transfers in the current program, and of starts in their task.
  DenseMap<Operation *, uint32_t> numbers;
  /// Where each command's records begin in its task.
  DenseMap<Operation *, uint32_t> commandNumbers;
  /// In the current task, where the host has read each table of routes.
  DenseMap<Value, uint32_t> routesNumbers;
  double filledShare = 1;
  DenseMap<Operation *, Flops> flops;
  Flops total; ///< of a step
  DenseMap<Location, uint32_t> locationNumbers;
  DenseMap<dist::ChannelAttr, uint32_t> channelNumbers;
};

} // namespace

schema::ElementType elementTypeOf(ShapedType type) {
  Type element = type.getElementType();
  return element.isBF16()    ? schema::ElementType::BF16
         : element.isF32()   ? schema::ElementType::F32
         : element.isFloat() ? schema::ElementType::E4M3
                             : schema::ElementType::I32;
}

int32_t extentNumber(graph::ExtentAttr extent, schema::ArtifactT &artifact) {
  if (!extent)
    return -1;
  auto found = llvm::find_if(artifact.extents, [&](const auto &own) {
    return own->first == extent.getFirst() && own->size == extent.getSize() &&
           own->unit == extent.getUnit() && own->second == extent.getSecond() &&
           own->name == extent.getName().getValue();
  });
  auto number = static_cast<int32_t>(found - artifact.extents.begin());
  if (found == artifact.extents.end())
    append(artifact.extents) = {{},
                                extent.getName().str(),
                                static_cast<uint32_t>(extent.getSize()),
                                static_cast<uint32_t>(extent.getUnit()),
                                static_cast<uint32_t>(extent.getFirst()),
                                extent.getSecond()};
  return number;
}

void writePrograms(ModuleOp module, KernelLibrary &kernels, schema::ArtifactT &artifact,
                   bool isToRun) {
  ProgramWriter writer(module, kernels, artifact, isToRun);
  for (auto [rank, program] : llvm::enumerate(exec::programsOf(module)))
    writer.write(program, rank);
  writer.finish();
}

} // namespace lfc::codegen
