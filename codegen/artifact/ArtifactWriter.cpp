#include "codegen/artifact/ArtifactWriter.h"

#include "codegen/artifact/ProgramWriter.h"
#include "dialects/graph/Model.h"

#include "llvm/Support/Endian.h"
#include "llvm/Support/xxhash.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

constexpr std::array<schema::UpdateKind, graph::getMaxEnumValForOptimizer() + 1> updateKinds = {
    schema::UpdateKind::AdamW, schema::UpdateKind::Muon, schema::UpdateKind::Frozen,
    schema::UpdateKind::Local};

class Writer {
public:
  Writer(ModuleOp program, const Target &target, schema::ArtifactT &artifact)
      : program(program), target(target), artifact(artifact), mesh(program), symbols(program) {}

  LogicalResult write(Code wanted) {
    writeModel();
    writeTarget();
    writeMesh();
    writeSharedBuffers();
    llvm::for_each(program.getOps<exec::BucketOp>(), [&](auto op) { writeBucket(op); });
    llvm::for_each(program.getOps<exec::ParameterOp>(), [&](auto op) { writeParameters(op); });
    writeSliceFunctions();
    KernelLibrary kernels(program, target);
    writePrograms(program, kernels, artifact, wanted == Code::Compiled);
    if (!target.host)
      for (auto [own, record] : llvm::zip_equal(exec::programsOf(program), artifact.programs))
        record->communicator_bytes =
            target.gpu->memoryOfCommunicators(exec::communicatorPeers(own));
    llvm::for_each(kernels.getKernels(), [&](const auto &kernel) { writeKernel(kernel); });
    if (wanted == Code::LeftOut)
      return success();
    FailureOr<std::vector<std::string>> modules = std::move(kernels).compileApart();
    if (failed(modules))
      return failure();
    for (auto [number, code] : llvm::enumerate(*modules))
      writeModule(std::move(code)).optional = number > 0;
    return success();
  }

private:
  void writeKernel(const KernelLibrary::Kernel &kernel) {
    schema::KernelT &record = append(artifact.kernels);
    record.name = kernel.name;
    record.module_ = kernel.module;
    record.grid = kernel.grid;
    record.block = kernel.block;
    record.argument_bytes = kernel.argumentBytes;
    if (!kernel.replacing || target.host) // the emulator needs neither
      return;
    record.shared_bytes = dynamicSharedBytesOf(kernel.replacing, *target.gpu);
    for (const TensorMap &map : tensorMapsOf(kernel.replacing))
      append(record.tensor_maps) = {{},
                                    map.argument,
                                    static_cast<uint32_t>(map.elementBytes),
                                    {map.sizes.begin(), map.sizes.end()},
                                    {map.strides.begin(), map.strides.end()},
                                    narrowed(map.box),
                                    static_cast<uint32_t>(map.swizzleBytes())};
  }

  schema::ModuleT &writeModule(std::string code) {
    schema::ModuleT &module = append(artifact.modules);
    if (!target.host && target.gpu->code.route == CodeDescription::Route::Source)
      module.source = std::move(code);
    else
      module.code.assign(code.begin(), code.end());
    return module;
  }

  static void writeFiles(const graph::FileFacts &facts, schema::ModelT &model) {
    model.vocabulary = facts.vocabulary;
    model.base_prefix = facts.basePrefix;
    model.ignored_suffixes = facts.ignoredSuffixes;
    model.spare_prefixes = facts.sparePrefixes;
    model.stacking = static_cast<schema::Stacking>(llvm::find(graph::stackings, facts.stacking) -
                                                   graph::stackings.begin());
    for (StringRef pair : facts.renamed)
      append(model.renamings) = {{}, pair.split('=').first.str(), pair.split('=').second.str()};
  }

  void writeGeneration() {
    schema::GenerationT &generation = *artifact.generation;
    auto limit = program->getAttrOfType<IntegerAttr>(graph::rewindLimitKey);
    generation.rewind_limit = limit ? limit.getInt() : artifact.seq_length;
    for (auto buffer : program.getOps<exec::BufferOp>())
      if (buffer.getKind() == graph::MemoryKind::Cache)
        generation.cache_bytes += buffer.getTotalBytes();
  }

  schema::ModelT &modelOf(StringRef owner) {
    if (owner != graph::referenceOwner)
      return owner.empty() ? *artifact.model : *artifact.teacher;
    if (!artifact.reference) {
      artifact.reference = std::make_unique<schema::ModelT>();
      artifact.reference->config = "{}";
      writeFiles(graph::modelFactsOf(program), *artifact.reference);
    }
    return *artifact.reference;
  }

  void writeModel() {
    graph::ModelFacts facts = graph::modelFactsOf(program);
    writeFiles(facts, *artifact.model);
    artifact.model->new_tensors = facts.newTensors;
    if (facts.teacher)
      writeFiles(*facts.teacher, *artifact.teacher);
    if (artifact.generation)
      writeGeneration();
    if (const auto &images = facts.images) {
      artifact.vision = std::make_unique<schema::VisionT>();
      *artifact.vision = {{},
                          static_cast<uint64_t>(images->patches),
                          static_cast<uint32_t>(images->patchSize),
                          static_cast<uint32_t>(images->mergeSize),
                          static_cast<int32_t>(images->imageToken),
                          static_cast<uint64_t>(images->width),
                          {images->rowSteps.begin(), images->rowSteps.end()},
                          {images->columnSteps.begin(), images->columnSteps.end()}};
    }
  }

  void writeTarget() {
    artifact.target = std::make_unique<schema::TargetT>();
    schema::TargetT &record = *artifact.target;
    record.name = target.name;
    if (target.host) {
      record.architecture = target.host->architecture;
      record.features = target.host->features;
    } else {
      record.device = schema::DeviceKind::Gpu;
      record.architecture = target.gpu->chip;
      record.peak_flops =
          artifact.precision == "f32" ? target.gpu->peakF32Flops : target.gpu->peakBf16Flops;
      record.peak_fp8_flops = target.gpu->peakFp8Flops;
      for (const auto &[key, values] : target.gpu->settings)
        append(record.settings) = {{}, key, values};
    }
    for (StringRef sentence : exec::fallbacksOf(program))
      artifact.fallbacks.push_back(sentence.str());
  }

  void writeMesh() {
    for (auto [axis, size] : llvm::enumerate(mesh.sizes())) {
      schema::MeshAxisT &record = append(artifact.mesh);
      record.name = axis == 0 ? "pp" : cast<StringAttr>(mesh.namesOf(axis)[0]).str();
      record.size = size;
    }
    artifact.replica_axes = narrowed(mesh.axesFor("batch"));
  }

  void writeSharedBuffers() {
    int64_t inputEnd = 0;
    for (auto buffer : program.getOps<exec::BufferOp>()) {
      int64_t offset = *buffer.getOffset();
      if (buffer.getInput()) {
        schema::InputT &input = append(artifact.inputs);
        auto type = cast<ShapedType>(*buffer.getType());
        input.name = *buffer.getInput();
        input.type = elementTypeOf(type);
        input.shape = type.getShape().vec();
        input.offset = offset;
        input.extent = extentNumber(buffer.getExtentAttr(), artifact);
        input.stream = buffer.getStream().value_or("");
        input.site = buffer.getSite().value_or("");
        input.second = buffer.getSecond();
        inputEnd = std::max(inputEnd, offset + buffer.getBytes());
      } else if (buffer.getOutput()) {
        schema::OutputT &output = append(artifact.outputs);
        output.name = buffer.getSymName();
        output.shape = {buffer.getBytes() / static_cast<int64_t>(sizeof(float))};
        output.offset = offset;
        output.divisor = buffer.getPer().value_or("");
      } else if (buffer.getValue()) {
        auto table = cast<DenseElementsAttr>(*buffer.getValue());
        auto values = llvm::to_vector(
            table.bitcast(IntegerType::get(table.getContext(), 32)).getValues<int32_t>());
        schema::ConstantT &constant = append(artifact.constants);
        constant.offset = offset;
        constant.data.resize(buffer.getBytes());
        std::memcpy(constant.data.data(), values.data(), constant.data.size());
      }
    }
    artifact.input_block = std::make_unique<schema::Range>(0, inputEnd);
  }

  void writeBucket(exec::BucketOp op) {
    auto offsetOf = [&](Attribute buffer) {
      return *symbols.lookup<exec::BufferOp>(cast<FlatSymbolRefAttr>(buffer).getAttr()).getOffset();
    };
    bucketNumbers[op.getSymName()] = artifact.buckets.size();
    schema::BucketT &record = append(artifact.buckets);
    record.pipeline_ranks = narrowed(op.getRanks());
    record.shard_axes = narrowed(mesh.axesOf(op.getAxes()));
    record.shard_elements = op.getLength() / op.getShards();
    record.master = offsetOf(op.getMastersAttr());
    record.is_base = graph::storageKindOf(op) != graph::StorageKind::Masters;
    record.packed = op.getPacked();
    if (op.getNarrow())
      record.format = schema::Format::BF16;
    if (FlatSymbolRefAttr scales = op.getScalesAttr()) {
      record.format = graph::storageKindOf(op) == graph::StorageKind::Nf4 ? schema::Format::NF4
                                                                          : schema::Format::MXFP4;
      record.scales = offsetOf(scales);
      record.scale_run = record.shard_elements * sizeof(float) /
                         symbols.lookup<exec::BufferOp>(scales.getAttr()).getBytes();
    }
    for (NamedAttribute named : op.getOptimizer()) {
      schema::OptimizerStateT &state = append(record.state);
      state.name = named.getName().str();
      state.offset = offsetOf(named.getValue());
    }

    record.summed_axes = narrowed(mesh.axesOf(op.getSummedAttr()));
    record.update = updateKinds.at(static_cast<size_t>(graph::optimizerOf(op)));
    if (record.update == schema::UpdateKind::AdamW && record.state.empty())
      record.update = schema::UpdateKind::Balance;
    if (!op.getDecayed())
      record.weight_decay = 0;
    if (graph::TrainingAttr training = op.getTrainingAttr()) {
      if (training.getColor())
        record.color = training.getColor().str();
      if (training.getLrScale())
        record.lr_scale = training.getLrScale().getValue().convertToFloat();
      if (training.getWeightDecay())
        record.weight_decay = training.getWeightDecay().getValue().convertToFloat();
    }
  }

  void writeSliceFunctions() {
    DenseMap<StringRef, uint32_t> numbers;
    for (auto [number, parameter] : llvm::enumerate(artifact.model->parameters))
      numbers[parameter->name] = number;
    for (auto function : program.getOps<graph::SliceFunctionOp>()) {
      schema::SliceFunctionT &record = append(artifact.optimizer->slice_functions);
      record.title = function.getTitle();
      for (auto step : function.getOps<graph::OrthogonalizeOp>()) {
        ArrayRef<int64_t> shape = graph::shapeOf(step), matrix = shape.take_back(2);
        record.slices.emplace_back(graph::rowsOf(shape) / matrix[0], matrix[0], matrix[1]);
      }
      for (StringRef name : function.getMatrices().getAsValueRange<StringAttr>())
        record.parameters.push_back(numbers.at(name));
      record.owners = narrowed(*function.getOwners());
    }
  }

  void writeParameters(exec::ParameterOp op) {
    auto tensors = op.getSegment().getNamedTensors();
    graph::CutAttr experts = op.getSegment().getExpertCut();
    StringRef owner = graph::ownerOf(symbols.lookup<exec::BucketOp>(op.getBucket()));
    auto inFiles = [&](StringRef name) {
      if (!owner.empty())
        name.consume_front((owner + "/").str());
      return name.str();
    };
    for (auto [number, tensor] : llvm::enumerate(tensors)) {
      schema::ParameterT &record = append(modelOf(owner).parameters);
      record.name = inFiles(tensor.getName());
      writeParameter(tensor, op.getBucket(), record);
      if (op.getSegment().getMatrices()) {
        record.fused_name = inFiles(op.getSegment().getName());
        record.fused_parts = tensors.size() / op.getSegment().getShape()[0];
      }
      if (experts) {
        record.home_axes = narrowed(experts.getAxes().asArrayRef());
        record.home = number * mesh.sizeOf(experts.getAxes().asArrayRef()) / tensors.size();
      }
    }
  }

  void writeParameter(graph::SegmentAttr segment, StringRef bucket, schema::ParameterT &record) {
    record.shape = segment.getShape().asArrayRef().vec();
    record.bucket = bucketNumbers.at(bucket);
    record.offset = segment.getOffset();
    if (graph::DrawAttr draw = segment.getDraw();
        draw && draw.getDistribution() == graph::Distribution::Indices)
      record.index_bound = static_cast<uint64_t>(draw.getBounds()[0]);
    for (graph::CutAttr attribute : segment.getCutList()) {
      schema::CutT &cut = append(record.cuts);
      cut.dimension = attribute.getDimension();
      cut.axes = narrowed(attribute.getAxes().asArrayRef());
      cut.runs = attribute.getRuns().asArrayRef().vec();
      cut.blocks = attribute.getBlocks().asArrayRef().vec();
    }
    if (segment.getAliases())
      for (StringRef alias : segment.getAliases().getAsValueRange<StringAttr>())
        record.aliases.push_back(alias.str());
  }

  ModuleOp program;
  const Target &target;
  schema::ArtifactT &artifact;
  const dist::Mesh mesh;
  SymbolTable symbols;
  DenseMap<StringRef, uint32_t> bucketNumbers;
};

} // namespace

FailureOr<std::string> writeArtifact(ModuleOp program, const Target &target,
                                     schema::ArtifactT artifact, Code code) {
  artifact.format_version = static_cast<uint32_t>(schema::FormatVersion::Current);
  if (failed(Writer(program, target, artifact).write(code)))
    return failure();
  flatbuffers::FlatBufferBuilder builder;
  FinishArtifactBuffer(builder, schema::Artifact::Pack(builder, &artifact));
  ArrayRef<uint8_t> body(builder.GetBufferPointer(), builder.GetSize());
  std::array<char, 8> checksum;
  llvm::support::endian::write64le(checksum.data(), llvm::xxh3_64bits(body));
  return llvm::toStringRef(body).str().append(checksum.data(), checksum.size());
}

} // namespace lfc::codegen
