// lfc-run: trains with a compiled artifact. It uses no LLVM, Python or network.

#include "runtime/checkpoint/RunFolder.h"
#include "runtime/train/Train.h"
#include "tools/Program.h"
#include "tools/recipe/Recipe.h"

#include <algorithm>

namespace lfc {
namespace {

namespace fs = std::filesystem;

constexpr const char *help = R"(Trains with a program that lfc has compiled.
Usage: lfc-run X.lfc [KEY=VALUE...]    an artifact from `lfc compile`
       lfc-run DIR [KEY=VALUE...]      a folder from `lfc train --stage`

The recipe in the artifact gives the defaults. KEY is a run-time key of docs/recipe.md, and VALUE
is YAML. The same command again resumes the run.

Examples:
  lfc-run gpt2.lfc model=models/gpt2 data.path=tokens/web output=runs/web
  lfc-run staged optimizer.lr=1e-4 time_limit=3h50m

Exit status: 0 done, 1 failed, 2 bad usage or input, 75 saved but unfinished.
)";

recipe::Recipe readRecipe(recipe::Settings &settings) {
  recipe::Recipe recipe = settings.read();
  if (recipe.run.data.paths.empty())
    throw InputError("data.path is not set; add data.path=PREFIX, for the token files PREFIX.bin "
                     "and PREFIX.idx that `lfc prepare` writes");
  if (recipe.hubName) {
    if (recipe.run.init == runtime::Init::Pretrained && !recipe.run.from)
      throw InputError("model is {}, which is no folder here, and lfc-run downloads nothing; add "
                       "model=FOLDER, or gather everything with `lfc train --stage DIR`",
                       *recipe.hubName);
    fmt::print(stderr, "model {} is no folder here, so checkpoints get no tokenizer from it\n",
               *recipe.hubName);
    recipe.run.model.clear();
  }
  recipe.run.model = runtime::findModelFolder(recipe.run.model);
  return recipe;
}

int run(std::vector<std::string> arguments) {
  runtime::Environment environment{.start = recordedStart()};
  auto has = [&](const char *flag) { return std::ranges::count(arguments, flag) > 0; };
  if (has("--help") || has("-h") || has("--version")) {
    fmt::print("{}", has("--version") ? "lfc-run " LFC_VERSION "\n" : help);
    return exitDone;
  }
  if (arguments.empty()) {
    fmt::print(stderr, "{}", help);
    return exitBadInput;
  }
  for (const std::string &argument : arguments)
    if (argument.starts_with('-'))
      throw InputError("unknown option {}; settings are KEY=VALUE, see lfc-run --help", argument);

  fs::path given = arguments.front();
  arguments.erase(arguments.begin());
  if (given.extension() == ".yaml" || given.extension() == ".yml")
    throw InputError("{0} is a recipe, not an artifact; use `lfc train {0}`", given.string());
  std::error_code ignored;
  bool staged = fs::is_directory(given, ignored);
  fs::path file = staged ? given / stagedArtifactName : given;
  if (staged && !fs::exists(file, ignored))
    throw InputError("{} holds no {}; a folder must come from `lfc train --stage`", given.string(),
                     stagedArtifactName);
  auto artifact = runtime::ArtifactFile::load(file);

  recipe::Settings settings(file.stem());
  settings.addText(artifact->recipe()->str(), "the recipe in " + file.string());
  settings.fixCompileKeys(file);
  if (staged)
    settings.addFile(given / stagedRunFileName);
  settings.addArguments(arguments);

  runtime::Outcome outcome = runtime::train(artifact, readRecipe(settings).run, environment);
  return outcome == runtime::Outcome::Done ? exitDone : exitUnfinished;
}

} // namespace
} // namespace lfc

int main(int argc, char **argv) {
  return lfc::runProgram("lfc-run", [&] { return lfc::run({argv + 1, argv + argc}); });
}
