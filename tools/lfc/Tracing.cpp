#include "tools/lfc/Tracing.h"

#include "models/families/Families.h"
#include "runtime/checkpoint/Checkpoint.h"
#include "runtime/checkpoint/RunFolder.h"
#include "runtime/support/Cache.h"
#include "runtime/support/Json.h"
#include "runtime/train/Settings.h"
#include "tools/lfc/Process.h"
#include "tools/lib/compiler/ModelConfig.h"

namespace lfc::driver {
namespace {

/// The front end checks what it makes by running this program.
std::string askFrontEnd(const char *job, json request) {
  request.update({{"cache", cacheFolder("imports")}, {"program", thisProgram()}});
  return askPython(job, request);
}

} // namespace

std::string traceModel(const std::string &config, const recipe::Recipe &recipe,
                       const fs::path &folder) {
  json settings = parseJson(config, "config.json");
  const json &type = settings["model_type"];
  const bool hasFamily = type.is_string() && models::findFamily(type.get<std::string>());
  const bool runsOwnCode = recipe.trustsCode && settings.contains("auto_map");
  if (recipe.frontend == "native" ||
      (recipe.frontend == "auto" && !runsOwnCode && (hasFamily || !type.is_string())))
    return "";
  try {
    return askFrontEnd("trace-model",
                       {{"config", config}, {"folder", folder}, {"trusted", runsOwnCode}});
  } catch (const InputError &error) {
    if (runsOwnCode && !hasFamily)
      throw;
    if (!hasFamily)
      throw InputError("{}\nmodel_type is {}, which is none of the native families that `lfc "
                       "models` lists",
                       error.what(), dumpJson(type));
    throw InputError("{}\nlfc also has a {} of its own, which frontend=native takes", error.what(),
                     type.get<std::string>());
  }
}

void addTraces(CompileOptions &options, const recipe::Recipe &recipe, const fs::path &modelFolder) {
  if (options.graph)
    return;
  const runtime::RunOptions &run = recipe.run;
  for (const fs::path &start : {modelFolder, run.from ? run.from->checkpoint : "",
                                run.loraInit.value_or(""), run.reference.value_or("")})
    if (!start.empty())
      checkCodeMayRun(start, recipe);
  options.traces.model = traceModel(options.config, recipe, modelFolder);
  if (!options.traces.model.empty() && run.init == runtime::Init::Random && !run.from)
    if (json tables = parseJson(options.traces.model, "the trace").at("computed"); !tables.empty())
      throw InputError(
          "init is random, but the model's code computes {}, which lfc would read from "
          "its weights; register it with persistent=False, or start from a folder "
          "that save_pretrained wrote",
          tables[0].get<std::string>());
  if (recipe.loss)
    options.traces.loss = askFrontEnd("trace-loss", {{"file", fs::absolute(recipe.loss->file)},
                                                     {"name", recipe.loss->name},
                                                     {"vocabulary", vocabularyOf(options)}});
}

void checkCodeMayRun(const fs::path &trained, const recipe::Recipe &recipe) {
  const fs::path folder = runtime::findTrainedFolder(trained);
  if (recipe.trustsCode || !runtime::Checkpoint::isAt(folder))
    return;
  try {
    if (!runtime::Checkpoint(folder, runtime::soleJob()).state().fixed.contains(runtime::codeKey))
      return;
  } catch (const runtime::DamagedCheckpoint &) {
    return; // which whoever loads it says
  }
  throw InputError("{} was trained through its model's own Python, which lfc runs only if told "
                   "to; add trust_remote_code=true",
                   folder.string());
}

} // namespace lfc::driver
