// From a Megatron checkpoint to a Hugging Face folder, or from a launch script to a recipe.

#include "runtime/support/Json.h"
#include "tools/lfc/Commands.h"
#include "tools/lfc/Model.h"
#include "tools/lfc/Process.h"
#include "tools/lib/NewFolder.h"
#include "tools/lib/compiler/ModelConfig.h"

namespace lfc::driver {
namespace {

struct ImportOptions {
  std::optional<std::string> checkpoint, model;
  std::vector<std::string> script; ///< and its own arguments
  std::string output;
  bool runs = false, allowsMismatch = false;
};

/// Adds the config of `model` to the request, and returns its folder, unless it is a lone file.
std::optional<fs::path> addModel(json &request, const std::string &model) {
  std::optional<fs::path> folder;
  if (!isFile(model))
    folder = TrainedModel(model, std::nullopt, /*needsWeights=*/false).folder;
  const json config = readJsonObject(folder ? *folder / "config.json" : fs::path(model));
  request["config"] = dumpJson(config);
  request["complete_config"] = completeConfig(config, model);
  request["config_name"] = model;
  return folder;
}

void importCheckpoint(const ImportOptions &options, json request, const fs::path &output) {
  const fs::path checkpoint = options.checkpoint.value_or("");
  std::optional<std::string> model = options.model;
  if (fs::path own = checkpoint / folderOfConfig; !model && isFile(own / "config.json")) {
    fmt::print(stderr, "note: --model is not given, so it is {}\n", own.string());
    model = own;
  }
  request["checkpoint"] = checkpoint;
  if (std::optional<fs::path> folder = model ? addModel(request, *model) : std::nullopt)
    runtime::writeCompanionFiles(output, runtime::readCompanionFiles(*folder));
  askPython("import-checkpoint", request);
}

void importScript(const ImportOptions &options, json request, const fs::path &output) {
  request.update({{"script", options.script}, {"run", options.runs}});
  if (options.model)
    request["is_model_folder"] = addModel(request, *options.model).has_value();
  askPython("import-script", request);
  try {
    recipe::Settings settings("recipe");
    settings.addText(readFile(output / "recipe.yaml"), "the recipe");
    settings.read();
  } catch (const InputError &error) {
    throw InputError("{} gives a recipe that lfc refuses: {}. Change the flag behind that key",
                     options.script.front(), error.what());
  }
}

} // namespace

void importCommand(CommandLine &line) {
  ImportOptions options;
  line.examples("  lfc import checkpoints/qwen3 --model Qwen/Qwen3-8B -o models/qwen3\n"
                "  lfc import --args pretrain_qwen3.sh -o qwen3\n"
                "  lfc import --args launch.sh -o job -- --tp 2    # these are the script's");
  line.option("CHECKPOINT", options.checkpoint,
              "Megatron's --save folder, or an iteration in it: torch or torch_dist");
  line.option("--args SCRIPT", options.script,
              "Write a recipe from this script and its own arguments")
      ->allow_extra_args();
  line.flag("--run", options.runs, "Run the script in Bash, with stand-ins for its launchers");
  line.option("--model MODEL", options.model,
              "A folder or hub name with the config and tokenizer, or a config.json");
  line.flag("--allow-mismatch", options.allowsMismatch,
            "Go on where the result would compute or train otherwise");
  line.option("-o,--output DIR", options.output, "A new or empty folder")->required();
  line.app.allow_extras();
  // Even after these dashes, CLI11 would take a script's flags for lfc's own.
  auto dashes = std::ranges::find(line.arguments, "--");
  std::vector afterDashes(std::ranges::next(dashes, 1, line.arguments.end()), line.arguments.end());
  line.arguments.erase(dashes, line.arguments.end());
  line.parse();

  if (line.app.remaining_size() > 0)
    throw InputError("lfc import does not take {}; a launch script's own flags go last, after --",
                     line.app.remaining().front());
  if (options.script.empty() && !afterDashes.empty())
    throw InputError("what follows -- is for a launch script; name one with --args");
  options.script.insert(options.script.end(), afterDashes.begin(), afterDashes.end());
  if (!options.checkpoint && options.script.empty())
    throw InputError("name a checkpoint's folder, or a launch script with --args; see lfc import "
                     "--help");
  if (options.checkpoint && !options.script.empty())
    throw InputError("--args is given, and so is a checkpoint, {}; import each on its own",
                     *options.checkpoint);
  if (options.runs && options.script.empty())
    throw InputError("--run is for a launch script; name one with --args, or leave --run out");
  NewFolder folder(options.output);
  const json request = {{"output", folder.path()}, {"allow_mismatch", options.allowsMismatch}};
  (options.checkpoint ? importCheckpoint : importScript)(options, request, folder.path());
  folder.publish();
  fs::path written = options.output;
  fmt::print(stderr, "wrote {}\n",
             (options.checkpoint ? written : written / "recipe.yaml").string());
}

} // namespace lfc::driver
