#include "tools/lib/compiler/Stages.h"

#include "codegen/artifact/AssignLibraries.h"
#include "codegen/cpu/CpuScan.h"
#include "codegen/tiles/scan/ScanReplacer.h"
#include "runtime/support/Error.h"

#include "mlir/Pass/PassManager.h"
#include "mlir/Pass/PassRegistry.h"

using namespace mlir;

namespace lfc {

passes::PipelineOptions pipelineOptionsFor(const CompileOptions &options) {
  const std::optional<codegen::GpuDescription> &gpu = options.target.gpu;
  bool hasTensorCores = gpu && gpu->peakBf16Flops > 0;
  passes::PipelineOptions pipeline{
      .verifiesModel = options.graph.has_value(),
      .lora = options.lora,
      .sideCount = options.objective.sideCount(),
      .optimization = options.optimization,
      .bf16 = options.precision == "auto" ? hasTensorCores : options.precision != "f32",
      .recompute = {options.recompute == "auto" ? "none" : options.recompute},
      .offload = options.offload,
      .expertReserve = options.parallel.epReserve.value_or(0),
      // A matmul needs some thousands of rows to reach a GPU's full rate, and hundreds on a CPU.
      .logitChunkBytes = uint64_t{gpu ? 1024U : 256U} << 20,
      .strips = static_cast<unsigned>(gpu ? 12 * gpu->multiprocessors : 64),
      .parallel = options.parallel,
      .trains = options.objective.task != models::Task::Generate,
      .rewinds = options.objective.rewinds};
  if (std::string &type = pipeline.optimization.muon.matmulType; type == "auto")
    type = hasTensorCores ? "bf16" : "f32";
  if (hasTensorCores) {
    pipeline.joinsAdapters = pipeline.bf16 && options.precision != "fp8";
    codegen::ScanSizes largest = codegen::largestScanSizes(*gpu, /*isDelta=*/false);
    pipeline.scans = {static_cast<unsigned>(largest.head), static_cast<unsigned>(largest.state)};
    largest = codegen::largestScanSizes(*gpu, /*isDelta=*/true);
    pipeline.deltaRules = {static_cast<unsigned>(largest.head),
                           static_cast<unsigned>(largest.state)};
  } else if (!gpu) {
    pipeline.scans = {32, 32, false}; // at Mamba-2's sizes, chunks of matmuls are faster
    pipeline.deltaRules = {codegen::largestCpuScanSize, codegen::largestCpuScanSize, false};
  }
  if (options.precision == "fp8")
    pipeline.fp8 = {options.fp8Scaling, gpu && gpu->hasFp8Tensors, gpu && gpu->hasFp8Blocks,
                    gpu ? gpu->fp8Encoding : "e4m3"};
  return pipeline;
}

void addStages(OpPassManager &manager, const CompileOptions &options,
               passes::PipelineOptions pipeline, StringRef after, StringRef last,
               ArrayRef<AddedPasses> added) {
  pipeline.microBatches = options.microBatches();
  auto findTarget = [target = options.target](const std::string &) { return target; };
  std::vector<passes::Stage> stages = passes::buildPipeline(
      pipeline, codegen::createAssignLibraries(findTarget, options.deterministic, options.kernels));
  stages.insert(stages.begin(), passes::Stage{.runs = false});
  bool hasBegun = after.empty();
  for (auto &[pass, runs] : stages) {
    StringRef name = pass ? pass->getArgument() : StringRef(modelStage);
    if (hasBegun && runs)
      manager.addPass(std::move(pass));
    for (const AddedPasses &each : added) {
      std::string fault;
      llvm::raw_string_ostream stream(fault);
      if (hasBegun && each.stage == name && failed(parsePassPipeline(each.passes, manager, stream)))
        throw InputError("--passes-after {}={}: {}", each.stage, each.passes,
                         StringRef(fault).trim().str());
    }
    if (name == last)
      break;
    hasBegun |= name == after;
  }
}

std::vector<std::string> stageNames() {
  std::vector<std::string> names = {modelStage.str()};
  for (passes::Stage &stage : passes::buildPipeline({}, codegen::createAssignLibraries(nullptr)))
    names.push_back(stage.pass->getArgument().str());
  return names;
}

} // namespace lfc
