#include "runtime/weights/AdapterFolder.h"

#include "runtime/support/Error.h"
#include "runtime/support/File.h"
#include "runtime/support/Hash.h"
#include "runtime/support/Json.h"
#include "runtime/weights/PeftKey.h"
#include "runtime/weights/TensorTable.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

namespace fs = std::filesystem;
using nlohmann::json;

namespace lfc::runtime {
namespace {

/// Each of these changes what the tensors mean.
constexpr std::array variantKeys = {"use_dora", "lora_bias", "layer_replication", "use_qalora",
                                    "alora_invocation_tokens"};

void readTrainedTokens(const std::string &file, json &config, AdapterConfig &adapter) {
  constexpr const char *key = "trainable_token_indices";
  if (config[key].is_array())
    readPeftKey(file, config, key, adapter.tokens[""]);
  else
    readPeftKey(file, config, key, adapter.tokens);
  for (const auto &[module, ids] : adapter.tokens) {
    if (std::ranges::any_of(ids, [](int64_t id) { return id < 0; }))
      throw InputError("{}: {} has a negative id; restore the file", file, key);
    if (ids != adapter.trainedTokens())
      adapter.keyBeyondRecipes = key;
  }
}

/// PEFT's other ways to begin, such as PiSSA, take the adapter's share out of the base.
bool leavesBaseAlone(const json &start) {
  return !start.is_string() || start == "gaussian" || start == "eva" || start == "orthogonal";
}

/// Tells two models apart without reading either whole, or knowing its family: it hashes the first
/// values of each matrix. Names do not count, nor does a second copy of a tied matrix.
std::string sampleWeights(const fs::path &folder) {
  constexpr uint64_t sampled = 1024;
  std::set<uint64_t> hashes;
  for (const auto &[name, tensor] : listSafetensors(folder, "model"))
    if (tensor.shape.size() == 2 && tensor.isFloat() && !tensor.isFp8()) {
      std::vector<float> values(std::min(sampled, elementCount(tensor.shape)));
      TensorReader(tensor).read(0, values);
      hashes.insert(hashBytes(std::as_bytes(std::span(values))));
    }
  return fmt::format("{:016x}", std::reduce(hashes.begin(), hashes.end()));
}

void readBaseFile(const std::string &file, AdapterConfig &adapter) {
  json base = readJsonObject(file);
  if (!base["model_overrides"].is_object() || !base["nf4"].is_boolean() ||
      !base["weights_sample"].is_string())
    throw InputError("{} needs model_overrides, nf4 and weights_sample; restore it", file);
  adapter.overrides = dumpJson(base["model_overrides"]);
  adapter.nf4 = base["nf4"];
  adapter.baseSample = base["weights_sample"];
}

/// The hub's cache keeps a model in models--OWNER--NAME/snapshots/COMMIT. Its name means the same
/// on any machine.
std::string portableName(const fs::path &model) {
  constexpr std::string_view kind = "models--";
  std::string name = model.parent_path().parent_path().filename();
  if (model.parent_path().filename() != "snapshots" || !name.starts_with(kind))
    return model.empty() ? "" : fs::absolute(model).lexically_normal().string();
  name.erase(0, kind.size());
  if (size_t slash = name.find("--"); slash != std::string::npos)
    name.replace(slash, 2, "/");
  return name;
}

} // namespace

bool isAdapterFolder(const fs::path &folder) { return isFile(folder / adapterConfigFile); }

AdapterConfig readAdapterConfig(const fs::path &folder) {
  std::string file = folder / adapterConfigFile;
  json config = readJsonObject(file);
  if (config["peft_type"] != "LORA")
    throw InputError("{}: peft_type is {}, but lfc reads only \"LORA\"", file,
                     dumpJson(config["peft_type"]));
  for (const char *key : variantKeys)
    if (!config[key].empty() && config[key] != false)
      throw InputError("{}: {} is {}, but lfc reads only plain LoRA; merge this adapter with PEFT",
                       file, key, dumpJson(config[key]));
  if (!leavesBaseAlone(config["init_lora_weights"]))
    throw InputError("{}: init_lora_weights is {}, so the adapter is for a changed base; have PEFT "
                     "merge it, or convert it to plain LoRA",
                     file, dumpJson(config["init_lora_weights"]));
  if (!config["r"].is_number_integer() || config["r"] < 1 || !config["lora_alpha"].is_number())
    throw InputError("{}: r is {} and lora_alpha is {}, but both must be numbers, r from 1", file,
                     dumpJson(config["r"]), dumpJson(config["lora_alpha"]));
  const json &base = config["base_model_name_or_path"];
  AdapterConfig adapter{base.is_string() ? base.get<std::string>() : "", config["r"],
                        config["lora_alpha"], config["fan_in_fan_out"] == true,
                        config["task_type"] == "SEQ_CLS"};
  readTrainedTokens(file, config, adapter);
  for (const char *key : {"rank_pattern", "alpha_pattern", "target_parameters"})
    if (!config[key].empty())
      adapter.keyBeyondRecipes = key;
  if (config["use_rslora"] == true)
    adapter.alpha *= std::sqrt(adapter.rank);
  if (isFile(folder / adapterBaseFile))
    readBaseFile(folder / adapterBaseFile, adapter);
  return adapter;
}

std::vector<int64_t> AdapterConfig::trainedTokens() const {
  return tokens.empty() ? std::vector<int64_t>() : tokens.begin()->second;
}

std::vector<int64_t> trainedTokens(const schema::Adapter &adapter) {
  return {adapter.tokens()->begin(), adapter.tokens()->end()};
}

bool AdapterConfig::mayBelongTo(const fs::path &folder) const {
  return baseSample.empty() || !hasSafetensors(folder, "model") ||
         baseSample == sampleWeights(folder);
}

CompanionFiles adapterFilesFor(const schema::Artifact &artifact, const AdaptedModel &base) {
  const schema::Adapter &adapter = *artifact.adapter();
  std::set<std::string> targets, whole;
  for (const flatbuffers::String *target : *adapter.targets())
    targets.insert(target->str());
  // PEFT matches the ends of names, and would adapt a convolution that ends as a linear layer does.
  std::vector<TensorTable::Entry> convolutions = modelWeights(artifact).entries;
  std::erase_if(convolutions, [](const auto &entry) { return entry.shape.size() <= 2; });
  auto targetFor = [&](const std::string &module) {
    size_t dot = module.rfind('.');
    auto endsAlike = [&](const auto &entry) {
      return entry.name.ends_with(module.substr(dot) + ".weight");
    };
    while (dot != std::string::npos && dot > 0 && std::ranges::any_of(convolutions, endsAlike))
      dot = module.rfind('.', dot - 1);
    return module.substr(dot + 1);
  };
  json tokens;
  for (const TensorTable::Entry &entry : masterWeights(artifact).entries) {
    if (std::string_view name = entry.name; name.ends_with(tokenRowsSuffix)) {
      name.remove_prefix(adapterPrefix.size());
      name.remove_suffix(tokenRowsSuffix.size());
      tokens[std::string(name)] = trainedTokens(adapter);
      continue;
    }
    size_t end = entry.name.rfind(".lora_");
    std::string module =
        entry.name.substr(0, end == std::string::npos ? entry.name.rfind('.') : end);
    if (end == std::string::npos)
      whole.insert(module.substr(module.rfind('.') + 1));
    else if (adapter.targets()->size() == 0)
      targets.insert(targetFor(module));
  }
  // Under SEQ_CLS, PEFT expects the whole head in the file.
  json task = artifact.objective() != schema::Objective::Reward ? json("CAUSAL_LM")
              : whole.empty()                                   ? json()
                                                                : json("SEQ_CLS");
  double alpha = adapter.alpha();
  json config = {{"peft_type", "LORA"},
                 {"task_type", task},
                 {"base_model_name_or_path", portableName(base.folder)},
                 {"r", adapter.rank()},
                 {"lora_alpha", alpha == std::floor(alpha) && alpha < 1e9 ? json(std::lround(alpha))
                                                                          : json(alpha)},
                 {"lora_dropout", adapter.dropout()},
                 {"target_modules", targets},
                 {"modules_to_save", whole.empty() ? json() : json(whole)},
                 {"fan_in_fan_out", adapter.input_major()},
                 {"bias", "none"},
                 {"inference_mode", true}};
  if (!tokens.is_null())
    config["trainable_token_indices"] = tokens;
  bool nf4 =
      std::any_of(artifact.buckets()->begin(), artifact.buckets()->end(),
                  [](const schema::Bucket *each) { return each->format() == schema::Format::NF4; });
  json baseFile = {{"model_overrides", parseJson(base.overrides, "model_overrides")},
                   {"nf4", nf4},
                   {"weights_sample", base.isRandom ? "random" : sampleWeights(base.folder)}};
  return {{adapterConfigFile, dumpJson(config, 2) + "\n"},
          {adapterBaseFile, dumpJson(baseFile, 2) + "\n"}};
}

} // namespace lfc::runtime
