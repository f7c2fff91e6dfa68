#include "tools/lib/export/TensorNames.h"

#include "models/families/PublishedConfigs.h"
#include "runtime/support/Error.h"
#include "runtime/support/Json.h"
#include "tools/lib/compiler/Compiler.h"
#include "tools/lib/compiler/FindTarget.h"

namespace lfc::exporter {
namespace {

/// The least program that has all of the model's tensors, stored as in its run.
std::string sketchOf(const StoredModel &model, const json &config) {
  CompileOptions options;
  options.config = dumpJson(config);
  options.configPath = model.folder / "config.json";
  if (model.trace)
    options.traces.model = model.trace(options.config);
  options.target = findTarget("cpu");
  options.recompute = "none";
  options.seqLength = 16;
  options.microBatchSize = options.globalBatchSize = 1;
  options.objective.task = model.isClassifier() ? models::Task::Reward : models::Task::Sft;
  options.lora = {.nf4 = model.adapter.nf4};
  return sketchArtifact(options).artifact;
}

} // namespace

const schema::Model *CompiledNames::model() {
  if (artifact.empty() && refusal.empty()) {
    // An earlier release trained on ambiguous configs, and any of their variants will do here.
    const json config = parseJson(stored.config(), "config.json");
    std::vector<json> variants = models::variantsOf(config);
    if (variants.empty())
      variants.push_back(json::object());
    for (const json &variant : variants)
      try {
        json chosen = config;
        chosen.update(variant);
        artifact = sketchOf(stored, chosen);
        break;
      } catch (const InputError &error) {
        refusal = error.what();
      }
  }
  return artifact.empty() ? nullptr : schema::GetArtifact(artifact.data())->model();
}

std::vector<std::shared_ptr<const runtime::ExpertStack>> CompiledNames::stacks() {
  if (!model())
    return {};
  return runtime::expertStacks(*schema::GetArtifact(artifact.data()), *model());
}

std::vector<std::string> CompiledNames::quantized() {
  if (!stored.adapter.nf4)
    return {};
  if (!model())
    throw InputError("{}", refusal);
  const auto &buckets = *schema::GetArtifact(artifact.data())->buckets();
  std::vector<std::string> names;
  for (const schema::Parameter *parameter : *model()->parameters())
    if (buckets[parameter->bucket()]->format() == schema::Format::NF4)
      names.push_back(parameter->name()->str());
  return names;
}

} // namespace lfc::exporter
