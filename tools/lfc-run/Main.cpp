// lfc-run: trains with a compiled artifact. It uses no LLVM or network, and Python only for
// rewards.

#include "runtime/checkpoint/RunFolder.h"
#include "runtime/device/gpu/Finish.h"
#include "runtime/device/gpu/TrialProcess.h"
#include "runtime/launch/Launch.h"
#include "runtime/profile/Measure.h"
#include "runtime/recipe/Recipe.h"
#include "runtime/serve/Serve.h"
#include "runtime/support/Cache.h"
#include "tools/lib/Program.h"
#include "tools/lib/Python.h"
#include "tools/lib/conformance/Suite.h"
#include "tools/lib/planner/costs/Calibration.h"

#include <algorithm>
#include <sstream>

namespace lfc {
namespace {

constexpr const char *help = R"(Trains with a program that lfc has compiled.
Usage: lfc-run X.lfc [KEY=VALUE...]    an artifact from `lfc compile`
       lfc-run DIR [KEY=VALUE...]      a folder from `lfc train --stage`
       lfc-run --check DIR [-o REPORT] [--only NAMES]
                                       the conformance suite, from `lfc targets --check --stage`

The recipe in the artifact gives the defaults. KEY is a run-time key of docs/recipe.md, and VALUE
is YAML. The same command again resumes the run. It starts an artifact's ranks on this machine,
unless mpirun, srun or torchrun started it as one of them; see docs/clusters.md.

  --profile   do not train, but time each command of a few steps; see docs/performance.md
  --serve     answer requests with an artifact that generates; see docs/generation.md
  --finish    do not train, but compile the kernels that the artifact carries as source, with the
              vendor's compiler on this machine

Examples:
  lfc-run gpt2.lfc model=models/gpt2 data.path=tokens/web output=runs/web
  lfc-run staged optimizer.lr=1e-4 time_limit=3h50m

Exit status: 0 done, 1 failed, 2 bad usage or input, 75 saved but unfinished.
)";

/// The file ends with it.
uint64_t checksumOf(const fs::path &artifact) {
  InputFile file(artifact);
  uint64_t checksum = 0;
  file.read(file.size() - sizeof checksum, std::as_writable_bytes(std::span(&checksum, 1)));
  return checksum;
}

fs::path artifactIn(const fs::path &given) {
  if (given.extension() == ".yaml" || given.extension() == ".yml")
    throw InputError("{0} is a recipe, not an artifact; use `lfc train {0}`", given.string());
  fs::path file = artifactAt(given);
  if (std::error_code ignored; file != given && !fs::exists(file, ignored))
    throw InputError("{} holds no {}; a folder must come from `lfc train --stage`", given.string(),
                     stagedArtifactName);
  return file;
}

void finish(std::vector<std::string> arguments) {
  std::erase(arguments, "--finish");
  if (arguments.size() != 1)
    throw InputError("--finish takes an artifact and nothing else: lfc-run X.lfc --finish");
  fs::path file = artifactIn(arguments.front());
  // Through a link, the file would be overwritten and not replaced in one step.
  std::string bytes = runtime::finishArtifact(*runtime::ArtifactFile::load(file));
  publishFile(fs::canonical(file), bytes);
  fmt::print(stderr, "finished {}\n", file.string());
}

int checkCommand(std::vector<std::string> arguments) {
  constexpr const char *usage = "lfc-run --check DIR [-o REPORT] [--only NAME,NAME]";
  std::erase(arguments, "--check");
  conformance::RunOptions options;
  std::optional<std::string> folder;
  for (size_t index = 0; index < arguments.size(); ++index) {
    const std::string &word = arguments[index];
    auto value = [&] {
      ++index;
      if (index == arguments.size() || arguments[index].empty())
        throw InputError("{} needs a value: {}", word, usage);
      return arguments[index];
    };
    if (word == "-o" || word == "--output") {
      options.report = value();
    } else if (word == "--only") {
      std::istringstream names(value());
      for (std::string name; std::getline(names, name, ',');)
        options.only.push_back(name);
    } else if (folder || word.starts_with('-')) {
      throw InputError("--check does not take `{}`: {}", word, usage);
    } else {
      folder = word;
    }
  }
  if (!folder)
    throw InputError("--check needs a folder from `lfc targets --check TARGET --stage DIR`: {}",
                     usage);
  return conformance::runSuite(thisProgram(), *folder, options) ? exitDone : exitFailed;
}

/// The run that a command line asks for.
class Run {
public:
  runtime::RunRequest read(std::vector<std::string> arguments) {
    profiles = std::erase(arguments, "--profile") > 0;
    serves = !profiles && std::erase(arguments, "--serve") > 0;
    if (arguments.empty())
      throw InputError("{0} needs an artifact: lfc-run X.lfc {0}",
                       serves ? "--serve" : "--profile");
    for (const std::string &argument : arguments)
      if (argument.starts_with('-'))
        throw InputError("unknown option {}; settings are KEY=VALUE, see lfc-run --help", argument);

    fs::path given = arguments.front();
    arguments.erase(arguments.begin());
    fs::path file = artifactIn(given);
    const schema::Artifact &loaded = *artifact.emplace(runtime::ArtifactFile::load(file));
    if (runtime::isUnfinished(loaded))
      throw InputError("the kernels of {0} are still source, as it was compiled without the "
                       "vendor's compiler; run `lfc-run {0} --finish` once",
                       given.string());

    recipe::Settings settings(file.stem());
    settings.addText(loaded.recipe()->str(), "the recipe in " + file.string());
    settings.fixCompileKeys(file);
    if (file != given)
      settings.addFile(given / stagedRunFileName);
    settings.addArguments(arguments);
    readRecipe(settings);
    std::vector<std::string> agreed = settings.runArguments();
    agreed.push_back(fmt::format("--profile={}", profiles));
    return {&loaded,
            checksumOf(file),
            agreed,
            recipe.run.output,
            serves ? std::nullopt : recipe.run.timeoutSeconds,
            serves ? 0 : recipe.run.restarts};
  }

  int train(runtime::Job &job) {
    environment.job = &job;
    if (serves) {
      runtime::serve(*artifact, recipe.run, environment);
      return exitDone;
    }
    if (profiles) {
      auto rates = [](const runtime::Profile &own) { return costs::calibrate(own).toYaml(); };
      fmt::print("{}", runtime::profile(*artifact, recipe.run, rates, environment));
      return exitDone;
    }
    if (recipe.hubName && job.rank() == 0)
      fmt::print(stderr, "model {} is no folder here, so checkpoints get no tokenizer from it\n",
                 *recipe.hubName);
    runtime::Outcome outcome = runtime::train(*artifact, recipe.run, environment);
    return outcome == runtime::Outcome::Done ? exitDone : exitUnfinished;
  }

private:
  void readRecipe(const recipe::Settings &settings) {
    recipe = settings.read();
    if (recipe.run.data.paths.empty() && !serves)
      throw InputError("data.path is not set; add data.path=PREFIX, for the token files PREFIX.bin "
                       "and PREFIX.idx that `lfc prepare` writes");
    recipe::findLocalModel(recipe);
    recipe.run.model = runtime::findModelFolder(recipe.run.model);
  }

  runtime::Environment environment{.start = recordedStart(), .python = pythonCommand({})};
  std::optional<runtime::ArtifactFile> artifact;
  recipe::Recipe recipe;
  bool profiles = false, serves = false;
};

int report(const std::exception_ptr &error) {
  return runProgram("lfc-run", [&]() -> int { std::rethrow_exception(error); });
}

int run(const std::vector<std::string> &arguments) {
  auto has = [&](const char *flag) { return std::ranges::count(arguments, flag) > 0; };
  if (has("--help") || has("-h") || has("--version")) {
    fmt::print("{}", has("--version") ? "lfc-run " LFC_VERSION "\n" : help);
    return exitDone;
  }
  if (arguments.empty()) {
    fmt::print(stderr, "{}", help);
    return exitBadInput;
  }
  if (arguments.front() == runtime::gpu::trialFlag) {
    runtime::gpu::serveTrials(*runtime::ArtifactFile::load("/proc/self/fd/0"),
                              {arguments.begin() + 1, arguments.end()});
    return exitDone;
  }
  if (has("--check") || has("--finish"))
    cleanUpOnSignals();
  if (has("--check"))
    return checkCommand(arguments);
  if (has("--finish")) {
    finish(arguments);
    return exitDone;
  }
  if (!std::getenv(startVariable)) // so that time_limit spans restarts
    recordStart();
  Run run;
  return runtime::runAsRank({.arguments = arguments,
                             .read = [&] { return run.read(arguments); },
                             .run = [&](runtime::Job &job) { return run.train(job); }},
                            report);
}

} // namespace
} // namespace lfc

int main(int argc, char **argv) {
  return lfc::runProgram("lfc-run", [&] { return lfc::run({argv + 1, argv + argc}); });
}
