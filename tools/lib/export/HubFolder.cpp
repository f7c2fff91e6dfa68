#include "tools/lib/export/HubFolder.h"

#include "runtime/support/Json.h"
#include "tools/lib/compiler/ModelConfig.h"
#include "tools/lib/export/ExportTensors.h"

#include <nlohmann/json.hpp>

namespace fs = std::filesystem;
using nlohmann::json;

namespace lfc::exporter {
using namespace runtime;
namespace {

std::string changeConfig(const std::string &text, const ConfigChanges &changes) {
  json config = parseJson(text, "config.json");
  auto change = [&](json &part) {
    if (changes.untiesHead)
      part["tie_word_embeddings"] = false;
    if (changes.vocabulary)
      part["vocab_size"] = *changes.vocabulary;
    if (changes.vocabulary && part.contains("padded_vocab_size"))
      part["padded_vocab_size"] = *changes.vocabulary;
  };
  change(config);
  if (config.contains("text_config") && config["text_config"].is_object())
    change(config["text_config"]);
  return dumpJson(config);
}

std::string writeTensors(const MergedTensors &tensors, const std::string &stem,
                         const std::string &wanted, const fs::path &to) {
  std::string type = wanted == "auto" ? exactType(tensors) : wanted;
  exportTensors(tensors, stem, to, type);
  return type;
}

} // namespace

std::string writeWholeModel(const StoredModel &model, const std::string &type, const fs::path &to) {
  CompiledNames names(model);
  MergedTensors tensors = listForExport(model.folder, "model", &names);
  std::string config = model.config();
  if (model.adapterFolder)
    config = changeConfig(config, mergeAdapter(tensors, model, *model.adapterFolder, names));
  std::string written = writeTensors(tensors, "model", type, to);
  const char *name = written == "bf16" ? "bfloat16" : written == "f16" ? "float16" : "float32";
  writeFile(to / "config.json",
            configForType(model.gainsScores() ? configForReward(config) : config, name));
  return written;
}

std::string writeAdapter(const fs::path &adapter, const std::string &base, const std::string &type,
                         const fs::path &to) {
  json config = readJsonObject(adapter / adapterConfigFile);
  config["base_model_name_or_path"] = base;
  writeFile(to / adapterConfigFile, dumpJson(config, 2) + "\n");
  if (isFile(adapter / adapterBaseFile))
    writeFile(to / adapterBaseFile, readFile(adapter / adapterBaseFile));
  return writeTensors(listForExport(adapter, "adapter_model"), "adapter_model", type, to);
}

} // namespace lfc::exporter
