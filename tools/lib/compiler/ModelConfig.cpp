#include "tools/lib/compiler/ModelConfig.h"

#include "models/Models.h"
#include "models/families/Families.h"
#include "models/families/PublishedConfigs.h"
#include "runtime/support/Error.h"
#include "runtime/support/Json.h"

namespace lfc {
namespace {

graph::ModelFacts buildLeastBatch(const std::string &config, const models::Traces &traces,
                                  const std::string &source, json *used = nullptr) {
  mlir::MLIRContext context(mlir::MLIRContext::Threading::DISABLED);
  mlir::OwningOpRef<mlir::ModuleOp> module =
      mlir::ModuleOp::create(mlir::UnknownLoc::get(&context));
  auto built = models::buildModel(*module, config, {1, 1, 1}, {}, {}, {}, traces, "", used);
  if (!built)
    throw InputError("{}: {}", source, toString(built.takeError()));
  return std::move(*built);
}

} // namespace

std::string correctedConfig(std::string_view given, std::string_view overrides) {
  return dumpJson(models::correctConfig(parseJson(given, "config.json"),
                                        parseJson(overrides, "model_overrides")));
}

std::string configForReward(std::string_view text) {
  json config = parseJson(text, "config.json");
  std::string family;
  if (const json &names = config["architectures"];
      names.is_array() && !names.empty() && names[0].is_string())
    family = names[0];
  for (const char *head :
       {"ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "ForSequenceClassification"})
    family.resize(std::min(family.size(), family.find(head)));
  config["architectures"] = {family + "ForSequenceClassification"};
  config.erase("num_labels");
  if (config["id2label"].size() != 1) {
    config["id2label"] = {{"0", "LABEL_0"}};
    config["label2id"] = {{"LABEL_0", 0}};
  }
  return dumpJson(config);
}

std::vector<std::string_view> towerOf(const json &config) {
  std::vector<std::string_view> prefixes;
  for (const models::Family &family : models::families())
    if (config.contains("vision_config") && config.value("model_type", json()) == family.modelType)
      std::ranges::remove_copy(family.tower, std::back_inserter(prefixes), std::string_view());
  return prefixes;
}

void describeConfig(schema::ModelT &model, const std::string &given, const std::string &corrected) {
  json config = parseJson(corrected, "config.json");
  model.config = corrected;
  model.equivalent_values = dumpJson(
      models::equivalentValues(given.empty() ? config : parseJson(given, "config.json"), config));
  model.tying_key = "tie_word_embeddings";
}

void describeConfig(schema::ModelT &model, const CompileOptions &options) {
  describeConfig(model, options.givenConfig, options.config);
  if (const std::string &trace = options.traces.model; !trace.empty())
    if (const json code = parseJson(trace, "the trace").at("code"); code.is_string())
      model.code = code;
  model.loss = options.traces.loss;
  const models::Task task = options.objective.task;
  if (task == models::Task::Reward)
    model.saved_config = configForReward(options.config);
  if (const json padding = parseJson(options.config, "config.json")["pad_token_id"];
      padding.is_number_integer() &&
      (task == models::Task::Reward || task == models::Task::Generate))
    model.padding_token = padding.get<int32_t>();
}

json completeConfig(json config, const std::string &source) {
  config.erase("quantization_config"); // it describes the files, not the model
  json complete;
  buildLeastBatch(dumpJson(config), {}, source,
                  &complete); // as a family reads its keys as it builds
  return complete;
}

int64_t vocabularyOf(const CompileOptions &options) {
  return buildLeastBatch(options.config, options.traces, options.configPath).vocabulary;
}

} // namespace lfc
