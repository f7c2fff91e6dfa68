#include "models/Models.h"

#include "models/families/Families.h"
#include "models/imported/ImportedModel.h"
#include "models/objectives/Objectives.h"

using namespace mlir;

namespace lfc::models {
namespace {

/// Keys that mean nothing to training, and that a user may still want in a checkpoint's config.
constexpr std::array<StringLiteral, 9> passedThroughKeys = {
    "architectures", "bos_token_id", "dtype",     "eos_token_id",  "max_position_embeddings",
    "pad_token_id",  "torch_dtype",  "use_cache", "pretraining_tp"};

void checkBalancing(ModuleOp module, const Balancing &balancing) {
  auto train = module.lookupSymbol<func::FuncOp>("train");
  bool hasExperts = !train.getOps<graph::ExpertsOp>().empty();
  bool hasBias =
      llvm::any_of(module.getOps<graph::ParameterOp>(), [](graph::ParameterOp parameter) {
        return parameter.getBalancingRate() && cast<StringAttr>(parameter.getAxes()[0]) == "scores";
      });
  bool predicts = llvm::any_of(train.getOps<graph::ReportOp>(),
                               [](graph::ReportOp op) { return op.getOutput() == "mtp_loss"; });
  auto check = [](StringRef key, double value, bool suits, StringRef what) {
    if (value != 0 && !suits)
      throw ConfigError("moe.{0} is {1}, but this model has no {2}; leave the key out", key,
                        asWritten(value), what);
  };
  check("balance_loss", balancing.balanceLoss.value_or(0), hasExperts, "experts");
  check("z_loss", balancing.zLoss, hasExperts, "experts");
  check("bias_update_rate", balancing.biasUpdateRate.value_or(0), hasBias, "correction bias");
  check("orthogonality_loss", balancing.orthogonalityLoss, hasExperts, "experts");
  check("capacity_factor", balancing.capacityFactor, hasExperts, "experts");
  check("mtp_loss", balancing.mtpLoss, predicts, "layer for multi-token prediction");
}

/// The runtime widens FP8 and MXFP4 weights by their scales, so they change no op. Returns the
/// method, if there is one.
std::string readQuantization(Config &config) {
  if (!config.has("quantization_config"))
    return "";
  Config quantization = config.object("quantization_config");
  std::string method = quantization.choice("quant_method", "", {"fp8", "mxfp4"});
  quantization.choice("fmt", "e4m3", {"e4m3", "float8_e4m3fn"});
  quantization.choice("activation_scheme", "dynamic", {"dynamic", "static"});
  return method;
}

/// MXFP4 files have the experts' matrices in it, and nothing else.
std::vector<std::string> expertsIn(ModuleOp module) {
  std::vector<std::string> names;
  for (auto parameter : module.getOps<graph::ParameterOp>())
    if (cast<graph::SegmentAttr>(parameter.getSegments()[0]).getMatrices() &&
        graph::ownerOf(parameter).empty())
      names.push_back(parameter.getSymName().str());
  return names;
}

const Family &familyOf(Config &config) {
  auto names = llvm::map_to_vector(families(), [](Family f) -> StringRef { return f.modelType; });
  return *findFamily(config.choice("model_type", "", names));
}

/// Refuses the settings that transformers applies to any model, unless the family has taken them.
ModelOutput buildNative(ModelBuilder &b, Config &config) {
  const Family &family = familyOf(config);
  config.refuseUnless("is_causal", true);
  config.refuseUnless("is_encoder_decoder", false);
  config.refuseUnless("add_cross_attention", false);
  config.refuseUnless("pruned_heads", nlohmann::json::object());
  ModelOutput model = family.build(b, config);
  auto refuseUnlessRead = [&](StringRef key, const nlohmann::json &neutral) {
    if (!config.wasRead(key))
      config.refuseUnless(key, neutral);
  };
  for (StringRef key :
       {"attention_chunk_size", "attn_logit_softcapping", "final_logit_softcapping"})
    refuseUnlessRead(key, nullptr);
  refuseUnlessRead("use_bidirectional_attention", false);
  refuseUnlessRead("per_layer_config", nlohmann::json::object());
  return model;
}

nlohmann::json parseTrace(const std::string &text) {
  return text.empty() ? nlohmann::json() : nlohmann::json::parse(text);
}

/// A config, and the trace of its model if that is imported.
struct Source {
  Config &config;
  nlohmann::json trace;

  ModelOutput build(ModelBuilder &b) const {
    return trace.is_null() ? buildNative(b, config) : buildImported(b, config, trace);
  }
};

/// The teacher goes first, so that its activations are gone before the student keeps any. Its
/// layers then take the numbers of the student's at the same depth, which is where a pipeline puts
/// them.
void addDistillation(ModelBuilder &b, const Source &student, const Source &source) {
  ModelBuilder teaching(b, graph::teacherOwner);
  ModelOutput teacher;
  try {
    readQuantization(source.config);
    teacher = source.build(teaching);
  } catch (const ConfigError &error) {
    throw ConfigError("in the config of distill.teacher, {0}", error.what());
  }
  Block &block = *b.getInsertionBlock();
  Operation *last = &*std::prev(b.getInsertionPoint());
  const ModelOutput model = student.build(b);
  auto theirs = llvm::make_range(block.begin(), std::next(last->getIterator()));
  auto layersIn = [](auto ops) {
    int64_t count = 0;
    for (Operation &op : ops)
      count = std::max(count, graph::layerOf(&op).value_or(-1) + 1);
    return count;
  };
  const int64_t from = layersIn(theirs), to = layersIn(llvm::make_range(theirs.end(), block.end()));
  for (Operation &op : theirs)
    if (std::optional<int64_t> layer = graph::layerOf(&op))
      graph::setLayer(&op, *layer * to / from);
  addDistillationLoss(b, model, teaching, teacher);
  b.facts.teacher = static_cast<const graph::FileFacts &>(teaching.facts);
}

void addTask(ModelBuilder &b, const Source &source, const std::optional<Source> &teacher,
             const nlohmann::json &loss) {
  if (teacher && !b.generates())
    return addDistillation(b, source, *teacher);
  const ModelOutput model = source.build(b);
  if (b.generates())
    addGenerationOutputs(b, model, source.config);
  else if (b.objective.task == Task::Dpo)
    addDpoLoss(b, model);
  else if (b.objective.task == Task::Reward)
    addRewardLoss(b, model, source.config);
  else if (b.objective.task == Task::Grpo)
    addPolicyLoss(b, model);
  else
    addNextTokenLoss(b, model, loss);
}

ModelFacts build(ModuleOp module, Config &config, BatchShape batch, const Balancing &balancing,
                 const Objective &objective, const Traces &traces, StringRef teacherConfig) {
  const Source source{config, parseTrace(traces.model)};
  const nlohmann::json loss = parseTrace(traces.loss);
  const std::string kind =
      source.trace.is_null() ? "a " + std::string(familyOf(config).modelType) : "an imported";
  const std::string quantization = readQuantization(config);
  std::optional<Config> theirs;
  std::optional<Source> teacher;
  if (objective.task == Task::Distill)
    teacher.emplace(theirs.emplace(nlohmann::json::parse(teacherConfig), "", nullptr),
                    parseTrace(traces.teacher));

  auto add = [&](ModelBuilder::Mode mode) {
    ModelBuilder builder(module, batch, mode, balancing, objective);
    addTask(builder, source, teacher, loss);
    if (objective.patchBudget.value_or(0) > 0 && !builder.facts.images)
      throw ConfigError("{0}, but {1} model takes no images",
                        objective.task == Task::Generate ? "--patches is given"
                                                         : "data.patch_budget is set",
                        kind);
    return builder.facts;
  };
  using enum ModelBuilder::Mode;
  if (objective.task == Task::Generate) {
    add(Prefill);
    if (!isRewardModel(config))
      add(Score);
    ModelFacts facts = add(Decode);
    if (facts.images)
      add(Encode);
    return facts;
  }
  ModelFacts facts = add(Train);
  checkBalancing(module, balancing);
  if (objective.task != Task::Grpo) // whose validation only samples
    facts = add(Evaluate);
  if (batch.sequences > 0) {
    add(Prefill);
    add(Decode);
  }
  // Not for a program that only generates, which would decode all experts for each token.
  if (quantization == "mxfp4" || (quantization == "fp8" && config.equals("expert_dtype", "fp4")))
    facts.inMxfp4 = expertsIn(module);
  return facts;
}

} // namespace

llvm::Expected<ModelFacts> buildModel(ModuleOp module, StringRef configJson, BatchShape batch,
                                      Overrides overrides, Balancing balancing,
                                      const Objective &objective, const Traces &traces,
                                      StringRef teacherConfig, nlohmann::json *used) {
  auto parsed = nlohmann::json::parse(configJson, nullptr, /*allow_exceptions=*/false);
  if (!parsed.is_object())
    return llvm::createStringError("it must hold a JSON object");
  module.getContext()->loadDialect<graph::GraphDialect>();
  try {
    Config config(std::move(parsed), "", used);
    for (const std::string &key : overrides.changed)
      config.markOverridden(key);
    if (objective.task != Task::Pretrain && !balancing.biasUpdateRate)
      balancing.biasUpdateRate = 0;
    ModelFacts facts = build(module, config, batch, balancing, objective, traces, teacherConfig);
    for (const std::string &key : overrides.changed)
      // Clearing one key to set the other is a sound way to move from an old form to a new one.
      if (std::string winner = config.hiderOf(key);
          !winner.empty() && !(config.isNull(key) && llvm::is_contained(overrides.changed, winner)))
        throw ConfigError("model_overrides sets {0}, but this config also has {1}, which takes "
                          "precedence; override that instead",
                          key, winner);
    for (const std::string &key : overrides.added)
      if (!config.wasRead(key) && !llvm::is_contained(passedThroughKeys, key))
        throw ConfigError("model_overrides sets {0}, which is not in this file and means nothing "
                          "to this model_type; check its spelling",
                          key);
    return facts;
  } catch (const ConfigError &error) {
    return llvm::createStringError(error.what());
  }
}

} // namespace lfc::models
