#include "tools/lfc/RecipeSteps.h"

#include "runtime/checkpoint/RunFolder.h"
#include "runtime/data/Samples.h"
#include "runtime/weights/AdapterFolder.h"
#include "runtime/weights/Companions.h"
#include "tools/lfc/Model.h"
#include "tools/lib/NewFolder.h"
#include "tools/lib/Program.h"

namespace lfc::driver {
namespace {

/// Copies what links point to, since the hub's cache is made of links.
void copyModel(const fs::path &from, const fs::path &to, bool withWeights) {
  fs::create_directory(to);
  for (const char *name : {"config.json", runtime::adapterConfigFile, runtime::adapterBaseFile})
    if (isFile(from / name))
      fs::copy_file(from / name, to / name);
  runtime::writeCompanionFiles(to, runtime::readCompanionFiles(from));
  if (!withWeights)
    return;
  for (const fs::path &file : fs::directory_iterator(from))
    if (file.extension() == ".safetensors" || file.filename() == "model.safetensors.index.json")
      fs::copy_file(file, to / file.filename());
}

/// Returns `grpo.rewards` for the copies. Each keeps its name, which its metric goes by.
recipe::Node copyRewards(const std::vector<runtime::RewardOptions> &rewards,
                         const fs::path &folder) {
  recipe::Node list{.kind = recipe::Node::Kind::List};
  for (const auto &[source, function, weight] : rewards) {
    const fs::path own =
        fs::path("rewards") / std::to_string(list.children.size()) / fs::path(source).filename();
    fs::create_directories(folder / own.parent_path());
    if (function.empty())
      copyModel(fetchModel(source, /*needsWeights=*/true), folder / own, true);
    else
      fs::copy_file(source, folder / own);
    recipe::Node named =
                     recipe::literalPath(own.string() + (function.empty() ? "" : ":" + function)),
                 weighted = recipe::Node::scalar(fmt::to_string(weight));
    named.key = function.empty() ? "model" : "function";
    weighted.key = "weight";
    list.children.push_back({.kind = recipe::Node::Kind::Map, .children = {named, weighted}});
  }
  return list;
}

} // namespace

void stage(const fs::path &folder, const fs::path &artifact, recipe::Settings settings) {
  const recipe::Recipe recipe = settings.read();
  const runtime::RunOptions &run = recipe.run;
  NewFolder draft(folder, "--stage");
  createFolder(draft.path() / "tokens");

  fs::copy_file(artifact, draft.path() / stagedArtifactName);
  copyModel(run.model, draft.path() / "model", recipe.needsWeights());
  settings.set("model", recipe::literalPath("./model"));

  if (run.from) {
    auto checkpoint = runtime::findCheckpoint(run.from->checkpoint);
    if (!checkpoint)
      throw InputError("from: {} is neither a checkpoint nor a run that has one",
                       run.from->checkpoint.string());
    if (fs::path within = draft.path().lexically_relative(fs::canonical(*checkpoint));
        *within.begin() != "..")
      throw InputError("--stage {}: it lies in {}, which it must hold a copy of; choose another",
                       folder.string(), checkpoint->string());
    fs::copy(*checkpoint, draft.path() / "from", fs::copy_options::recursive);
    settings.set("from.checkpoint", recipe::literalPath("from"));
  }

  for (const auto &[key, path] :
       {std::pair("lora.init", run.loraInit),
        {"dpo.reference", run.reference},
        {"distill.teacher", run.teacher.empty() ? std::nullopt : std::optional(run.teacher)}})
    if (path) {
      copyModel(runtime::findModelFolder(*path), draft.path() / key, true);
      settings.set(key, recipe::literalPath(key));
    }
  if (!run.policy.rewards.empty())
    settings.set("grpo.rewards", copyRewards(run.policy.rewards, draft.path()));
  if (run.data.chatTemplate) {
    fs::copy_file(*run.data.chatTemplate, draft.path() / "chat_template.jinja");
    settings.set("data.template", recipe::literalPath("chat_template.jinja"));
  }

  int copied = 0;
  replaceDataPaths(settings, findDataSets(run.data), [&](const DataSet &set) {
    if (set.path == "random")
      return set.path;
    std::string prefix = fmt::format("tokens/{}", copied++);
    for (const std::string &pair : runtime::tokenFilesOf(set.path, objectiveOf(recipe)))
      for (const char *extension : {".bin", ".idx"})
        fs::copy_file(pair + extension,
                      draft.path() / (prefix + pair.substr(set.path.size()) + extension));
    return prefix;
  });

  // As it was written, so that a relative path moves with the folder.
  settings.set("output", settings.written("output"));
  publishFile(draft.path() / stagedRunFileName,
              "# Run-time keys for `lfc-run <this folder>`. Paths are relative to this file.\n" +
                  settings.toYaml(recipe::Phase::Run));
  draft.publish();
}

} // namespace lfc::driver
