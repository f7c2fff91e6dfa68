#include "tools/lib/compiler/Compiler.h"

#include "codegen/artifact/ArtifactWriter.h"
#include "codegen/artifact/AssignLibraries.h"
#include "codegen/artifact/KernelLibrary.h"
#include "models/Models.h"
#include "passes/BlockUtils.h"
#include "passes/Pipeline.h"
#include "passes/optimizer/Rules.h"
#include "runtime/support/Error.h"
#include "tools/lib/compiler/Batching.h"
#include "tools/lib/compiler/Footprint.h"
#include "tools/lib/compiler/ModelConfig.h"
#include "tools/lib/compiler/RecomputeSearch.h"
#include "tools/lib/compiler/SizeChecks.h"
#include "tools/lib/compiler/Survey.h"

#include "mlir/IR/Verifier.h"
#include "mlir/Pass/PassManager.h"
#include "passes/adapt/TrainTokens.h"
#include "llvm/ADT/StringExtras.h"

#include <fmt/ranges.h>

#include <set>

using namespace mlir;

namespace lfc {
namespace {

constexpr StringLiteral firstStage = "model", plannedStage = "plan-memory";
constexpr StringLiteral sourceStage = "source", ptxStage = "ptx";

/// By their products: cheaper ops may be repeated on other ranks.
std::vector<std::vector<int64_t>> layersOfRanks(ModuleOp module) {
  std::vector<std::vector<int64_t>> all;
  for (const exec::Program &program : exec::programsOf(module)) {
    std::set<int64_t> layers;
    for (func::FuncOp task : program.tasks)
      for (auto product : task.getOps<exec::GemmOp>())
        if (std::optional<int64_t> layer = graph::layerOf(product))
          layers.insert(*layer);
    all.emplace_back(layers.begin(), layers.end());
  }
  return all;
}

class Compilation {
public:
  /// A sketch is one of many that are made side by side, so it takes one thread and no checks.
  explicit Compilation(const CompileOptions &given, bool isSketch = false)
      : options(given), target(given.target), verifiesEachPass(!isSketch),
        context(isSketch ? MLIRContext::Threading::DISABLED : MLIRContext::Threading::ENABLED) {
    checkBatch(options);
    if (!target.host && options.parallel.ranks() > 1 &&
        !target.gpu->settings.contains("collectives.files"))
      throw InputError("`parallel` comes to {} ranks, but the description of {} has no "
                       "`collectives`; add that, or use one rank",
                       options.parallel.ranks(), target.name);
    DialectRegistry registry;
    codegen::registerBackends(registry);
    context.appendDialectRegistry(registry);
    context.printOpOnDiagnostic(false);
    context.getDiagEngine().registerHandler([this](Diagnostic &diagnostic) {
      if (passes::isRefusal(diagnostic))
        refusal = diagnostic.str();
      llvm::raw_string_ostream(diagnostics) << diagnostic << " at " << diagnostic.getLocation();
    });
    bool hasMatrixUnits = target.gpu && target.gpu->peakBf16Flops > 0;
    bf16 = options.precision == "auto" ? hasMatrixUnits : options.precision != "f32";
    if (muon.matmulType == "auto")
      muon.matmulType = hasMatrixUnits ? "bf16" : "f32";
    if (options.precision == "fp8")
      fp8 = {options.fp8Scaling, target.gpu && target.gpu->hasFp8Tensors,
             target.gpu && target.gpu->hasFp8Blocks, target.gpu ? target.gpu->fp8Encoding : "e4m3"};
    if (!choosesRecompute())
      recompute.mode = options.recompute;
  }

  /// Leaves `program` planned and verified, with the fastest choice that fits.
  void plan() {
    search();
    if (!isWithinLimit())
      refuseFootprint(fullest(), options, expertReserve);
    PassManager manager(&context, ModuleOp::getOperationName(), PassManager::Nesting::Implicit);
    bool isPlanned = false;
    for (std::unique_ptr<Pass> &pass : pipeline())
      if (std::exchange(isPlanned, isPlanned || pass->getArgument() == plannedStage))
        manager.addPass(std::move(pass));
    if (failed(verify(*program)))
      reportFault();
    run(manager);
  }

  Sketch sketch() {
    search();
    return {write(codegen::Code::LeftOut), fullest().total(), effort};
  }

  ModelSurvey survey() {
    sizesToTry();
    buildModel();
    ModelSurvey found = surveyModel(*program);
    found.precision = precision();
    return found;
  }

  /// Routers that are being balanced seldom send a rank twice its share, so to reserve only that
  /// costs less than to recompute.
  void search() {
    for (int64_t size : sizesToTry()) {
      options.microBatchSize = size;
      if (fits())
        return;
    }
    if (choosesReserve()) {
      expertReserve = 2;
      if (fits())
        return;
    }
    if (choosesRecompute() && searchRecompute())
      return;
    if (choosesReserve()) {
      expertReserve = 1;
      if (fits() && choosesRecompute()) {
        recompute = {};
        if (!fits())
          searchRecompute();
      }
    }
  }

  std::string emit(const std::string &stage) {
    if (choosesRecompute() || choosesReserve())
      plan();
    else
      options.microBatchSize = sizesToTry().front();
    verifiesEachPass = true;
    lower(stage);
    std::string text;
    llvm::raw_string_ostream stream(text);
    program->print(stream, OpPrintingFlags().enableDebugInfo());
    return text;
  }

  std::string emitKernels(const std::string &stage) {
    bool isPtx = stage == ptxStage;
    if (!target.gpu ||
        (isPtx && (target.host || target.gpu->code.route != codegen::CodeDescription::Route::Nvvm)))
      throw InputError("--emit is {}, but target is {}; set one such as cuda:sm_90", stage,
                       target.name);
    plan();
    codegen::KernelLibrary kernels(*program, target);
    for (auto task : program->getOps<func::FuncOp>())
      for (Operation *command : exec::commandsOf(task))
        kernels.callFor(command);
    FailureOr<std::string> text =
        isPtx ? std::move(kernels).compileToPtx() : std::move(kernels).printSource();
    if (failed(text))
      throw RunError("compiling the kernels for {} failed: {}", target.name, diagnostics);
    return std::move(*text);
  }

  std::string write(codegen::Code code = codegen::Code::Compiled) {
    schema::ArtifactT artifact;
    artifact.compiler_version = LFC_VERSION;
    artifact.recipe = options.recipe;
    artifact.precision = precision();
    artifact.recompute = describe(recompute);
    artifact.deterministic = options.deterministic;
    artifact.seq_length = options.seqLength;
    artifact.micro_batch_size = options.microBatchSize;
    artifact.global_batch_size = options.globalBatchSize;
    artifact.optimizer = std::make_unique<schema::OptimizerT>();
    artifact.optimizer->name = options.optimization.name;
    artifact.optimizer->groups = describe(options.optimization.rules);
    artifact.optimizer->muon = describe(muon);
    artifact.optimizer->ns_steps = muon.steps;
    artifact.model = std::make_unique<schema::ModelT>();
    describeConfig(*artifact.model, options);
    for (StringRef pair : facts.renamed)
      artifact.model->renamings.push_back(std::make_unique<schema::RenamingT>(
          schema::RenamingT{{}, pair.split('=').first.str(), pair.split('=').second.str()}));
    artifact.model->vocabulary = facts.vocabulary;
    artifact.model->base_prefix = facts.basePrefix;
    artifact.model->ignored_suffixes = facts.ignoredSuffixes;
    artifact.model->spare_prefixes = facts.sparePrefixes;
    artifact.model->new_tensors = facts.newTensors;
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
    artifact.batching = describeBatching(options, traits);
    describeObjective(artifact);
    if (fullest().offloadedBytes > 0)
      exec::noteFallback(*program, "offload saves nothing on a CPU, whose memory is the host's");
    FailureOr<std::string> bytes =
        codegen::writeArtifact(*program, target, std::move(artifact), code);
    if (failed(bytes))
      throw RunError("compiling the kernels for {} failed: {}", target.name, diagnostics);
    return std::move(*bytes);
  }

private:
  std::string precision() const { return !fp8.scaling.empty() ? "fp8" : bf16 ? "bf16" : "f32"; }
  bool generates() const { return options.objective.task == models::Task::Generate; }

  /// Builds the model once, for one row, where the layout depends on what it is like.
  std::vector<int64_t> sizesToTry() {
    int64_t given = options.microBatchSize;
    if (generates() ||
        (!options.choosesMicroBatch && options.objective.task == models::Task::Pretrain))
      return {given};
    options.microBatchSize = 1;
    buildModel(/*isProbe=*/true);
    return options.choosesMicroBatch || traits.takesImages ? microBatchSizes(options, traits)
                                                           : std::vector{given};
  }

  void describeObjective(schema::ArtifactT &artifact) const {
    const models::Objective &objective = options.objective;
    artifact.objective = static_cast<schema::Objective>(objective.task);
    artifact.packed = objective.packed;
    artifact.chunk_length = batchShapeOf(options, traits).chunk;
    artifact.recurrent = generates() && traits.hasScans;
    if (objective.task == models::Task::Dpo) {
      artifact.preference = describe(objective.preference);
      artifact.averages_tokens = objective.preference.averagesTokens();
    }
    if (const std::optional<Lora> &lora = options.lora) {
      artifact.adapter = std::make_unique<schema::AdapterT>();
      *artifact.adapter = {{},
                           static_cast<uint64_t>(lora->rank),
                           lora->alpha,
                           lora->dropout,
                           lora->targets,
                           describe(*lora),
                           isInputMajor,
                           lora->tokens};
    }
  }

  void run(PassManager &manager) {
    manager.enableVerifier(verifiesEachPass);
    check(manager.run(*program));
  }

  void check(LogicalResult result) const {
    if (succeeded(result))
      return;
    if (!refusal.empty())
      throw InputError("{}", refusal);
    reportFault();
  }

  [[noreturn]] void reportFault() const {
    throw RunError("a fault in the compiler, not in the recipe: {}", diagnostics);
  }

  /// These passes come before a recipe's rules, which may match the adapters.
  void adapt() {
    const std::optional<Lora> &lora = options.lora;
    if (!lora && !generates())
      return;
    program->walk([&](graph::MatmulOp product) { isInputMajor |= !product.getTransposeRhs(); });
    PassManager manager(&context);
    manager.addPass(
        passes::createFreezeModel({lora && lora->nf4, llvm::to_vector(facts.newTensors)}));
    if (lora)
      manager.addPass(passes::createApplyLora(
          {lora->rank, lora->alpha, llvm::to_vector(lora->targets), lora->dropout,
           lora->localLayers, lora->localLr, lora->localLrRatio, options.objective.samplesPerRow(),
           llvm::to_vector(facts.renamed)}));
    run(manager);
    if (lora && !lora->tokens.empty())
      check(passes::trainTokens(*program, lora->tokens, facts.renamed));
    if (options.objective.task != models::Task::Generate)
      noteAdaptersBeyondPeft();
  }

  void noteAdaptersBeyondPeft() {
    for (auto parameter : program->getOps<graph::ParameterOp>())
      for (StringRef part : facts.beyondPeft)
        if (StringRef name = parameter.getSymName(); name.contains(".lora_") && name.contains(part))
          exec::noteFallback(*program, "PEFT does not load this family's adapters on *" + part +
                                           "; merge them with `lfc export`, or leave them out of "
                                           "lora.targets");
  }

  bool choosesRecompute() const { return options.recompute == "auto"; }
  bool choosesReserve() const { return parallel.ep > 1 && !parallel.epReserve; }

  const Footprint &fullest() const {
    return *std::ranges::max_element(footprints, {}, &Footprint::total);
  }

  bool isWithinLimit() const {
    return fullest().total() <= options.memoryLimit.value_or(UINT64_MAX);
  }

  /// Plans with the current choices. Verifying takes half of the time, so only the first plan has
  /// each of its passes verified, and the last its result.
  bool fits() {
    lower(plannedStage);
    verifiesEachPass = false;
    footprints = footprintsOf(*program, target);
    program->walk([&](Operation *op) { effort += exec::isCommand(op) ? 1 : 0; });
    return isWithinLimit();
  }

  /// Goes on from a plan that recomputes nothing, and keeps its stages.
  bool searchRecompute() {
    if (auto counts = (*program)->getAttrOfType<DenseI64ArrayAttr>(dist::layersKey))
      parallel.layers = counts.asArrayRef().vec();
    RecomputeSearch search(layersOfRanks(*program), *options.memoryLimit);
    bool found = false;
    while (search.revise(llvm::map_to_vector(footprints, std::mem_fn(&Footprint::total)))) {
      recompute = search.proposal();
      found = fits();
    }
    return found;
  }

  void buildModel(bool isProbe = false) {
    program = ModuleOp::create(UnknownLoc::get(&context));
    llvm::Expected<models::ModelFacts> built = models::buildModel(
        *program, options.config, isProbe ? paddedShapeOf(options) : batchShapeOf(options, traits),
        {options.changedKeys, options.addedKeys}, options.balancing, options.objective);
    if (!built)
      throw InputError("{}: {}", options.configPath, toString(built.takeError()));
    facts = *built;
    if (isProbe) {
      traits = {*program, facts};
      if (options.choosesMicroBatch) // while advice can go by the recipe's own numbers
        checkLayout(*program, options);
      return;
    }
    checkAddressable(*program, options);
    checkLayout(*program, options);
    adapt();
    traits = {*program, facts};
    if (llvm::Error error = generates() ? llvm::Error::success()
                                        : passes::applyRules(*program, options.optimization))
      throw InputError("{}", toString(std::move(error)));
  }

  std::vector<std::unique_ptr<Pass>> pipeline() const {
    passes::PipelineOptions settings{
        .bf16 = bf16,
        .fp8 = fp8,
        .recompute = recompute,
        .offload = options.offload,
        .expertReserve = expertReserve,
        .microBatches = static_cast<unsigned>(microBatchesOf(options)),
        // A product needs some thousands of rows to reach a GPU's full rate, and hundreds on a CPU.
        .logitChunkBytes = uint64_t{target.gpu ? 1024U : 256U} << 20,
        .strips = static_cast<unsigned>(target.gpu ? 8 * target.gpu->multiprocessors : 64),
        .parallel = parallel,
        .cacheLength = generates() ? options.seqLength : 0,
        .muon = muon};
    return passes::buildPipeline(
        settings, codegen::createAssignLibraries([this](const std::string &) { return target; },
                                                 options.deterministic));
  }

  /// Builds the model, and runs the pipeline up to `lastStage`.
  void lower(StringRef lastStage) {
    buildModel();
    if (lastStage == firstStage)
      return;
    PassManager manager(&context, ModuleOp::getOperationName(), PassManager::Nesting::Implicit);
    for (std::unique_ptr<Pass> &pass : pipeline()) {
      bool isLast = pass->getArgument() == lastStage;
      manager.addPass(std::move(pass));
      if (isLast)
        break;
    }
    run(manager);
  }

  CompileOptions options; ///< whose `microBatchSize` the search may change
  const codegen::Target &target;
  bool verifiesEachPass;
  bool bf16 = false, isInputMajor = false;
  MuonSettings muon = options.optimization.muon;
  passes::ApplyFp8Options fp8;
  /// What the search for a plan may change.
  Parallelism parallel = options.parallel;
  Recomputation recompute;
  double expertReserve = parallel.epReserve.value_or(0);
  std::vector<Footprint> footprints; ///< of the last plan
  uint64_t effort = 0;
  std::string diagnostics, refusal;
  MLIRContext context;
  OwningOpRef<ModuleOp> program;
  models::ModelFacts facts;
  ModelTraits traits;
};

} // namespace

std::string describe(const Lora &lora) {
  const auto &[rank, alpha, targets, dropout, nf4, localLayers, localLr, localLrRatio, tokens] =
      lora;
  std::set<std::string> sorted(targets.begin(), targets.end());
  return fmt::format("{{rank: {}, alpha: {}, targets: {}, dropout: {}, base: {}{}{}}}", rank, alpha,
                     targets.empty() ? "all-linear" : fmt::format("[{}]", fmt::join(sorted, ", ")),
                     dropout, nf4 ? "nf4" : "none",
                     localLayers == 0
                         ? ""
                         : fmt::format(", local_layers: {}, local_lr: {}, local_lr_ratio: {}",
                                       localLayers, localLr, localLrRatio),
                     tokens.empty() ? "" : fmt::format(", tokens: {}", tokens));
}

std::string describe(const models::Preference &preference) {
  const auto &[beta, loss, labelSmoothing, sftLoss, margin] = preference;
  return fmt::format("{{beta: {}, loss: {}, label_smoothing: {}, sft_loss: {}, margin: {}}}", beta,
                     loss, labelSmoothing, sftLoss, margin);
}

std::string compileArtifact(const CompileOptions &options) {
  Compilation compilation(options);
  compilation.plan();
  return compilation.write();
}

Sketch sketchArtifact(const CompileOptions &options) {
  return Compilation(options, /*isSketch=*/true).sketch();
}

ModelSurvey surveyModel(CompileOptions options) {
  options.parallel = {};
  options.microBatchSize = options.globalBatchSize = 1;
  options.choosesMicroBatch = false;
  return Compilation(options, /*isSketch=*/true).survey();
}

std::string emitStage(const CompileOptions &options, const std::string &stage) {
  if (std::vector<std::string> stages = stageNames(); !llvm::is_contained(stages, stage))
    throw InputError("--emit is {}, but must be one of: {}", stage, llvm::join(stages, ", "));
  return stage == ptxStage || stage == sourceStage ? Compilation(options).emitKernels(stage)
                                                   : Compilation(options).emit(stage);
}

std::vector<std::string> stageNames() {
  std::vector<std::string> names = {firstStage.str()};
  for (std::unique_ptr<Pass> &pass :
       passes::buildPipeline({}, codegen::createAssignLibraries(nullptr)))
    names.push_back(pass->getArgument().str());
  names.push_back(sourceStage.str());
  names.push_back(ptxStage.str());
  return names;
}

} // namespace lfc
