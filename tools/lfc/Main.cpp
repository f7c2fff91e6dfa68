// lfc: parses the command line, and hands over to a command.

#include "models/families/Families.h"
#include "runtime/recipe/Keys.h"
#include "runtime/support/Interruption.h"
#include "tools/lfc/Commands.h"
#include "tools/lfc/Export.h"
#include "tools/lfc/Import.h"
#include "tools/lfc/Inference.h"
#include "tools/lfc/Process.h"
#include "tools/lfc/Targets.h"
#include "tools/lfc/Upgrade.h"
#include "tools/lib/Program.h"
#include "tools/lib/compiler/Compiler.h"
#include "tools/lib/conformance/Staging.h"

#include <CLI/CLI.hpp>
#include <fmt/ranges.h>

namespace lfc::driver {
namespace {

CLI::App *addRecipeCommand(CLI::App &app, RecipeArguments &arguments, const std::string &name,
                           const std::string &description, const std::string &examples) {
  CLI::App *command = app.add_subcommand(name, description)->footer("Examples:\n" + examples);
  command->add_option("RECIPE", arguments.file, "A YAML file; `lfc keys` lists its keys")
      ->required()
      ->type_name("");
  command->add_option("SETTINGS", arguments.settings, "KEY=VALUE: a dotted recipe key, and YAML")
      ->type_name("");
  return command;
}

constexpr const char *clusterHelp =
    "Rates and links: a YAML file, or the output folder of --profile; see docs/planning.md";

void addLayoutOptions(CLI::App &command, RecipeArguments &arguments) {
  command
      .add_option("--devices", arguments.devices,
                  "To choose a layout for; this machine's by default")
      ->type_name("N");
  command.add_option("--cluster", arguments.cluster, clusterHelp)->type_name("FILE");
}

void addCompileCommand(CLI::App &app, RecipeArguments &arguments, CompileArguments &own) {
  CLI::App *command = addRecipeCommand(
      app, arguments, "compile", "Compile an artifact; needs no weights, data or device",
      "  lfc compile examples/gpt2.yaml target=cuda:sm_90 -o gpt2.lfc\n"
      "  lfc compile examples/gpt2.yaml --emit=model\n"
      "  lfc compile examples/gpt2.yaml -o gpt2.lfc --mlir-print-ir-after=fuse --mlir-timing\n\n"
      "It takes the --mlir-* flags for printing and timing that `lfc-opt --help` lists.");
  command->add_option("-o,--output", own.output, "Where the artifact or the IR goes")
      ->type_name("FILE");
  std::vector<std::string> stages = stageNames();
  stages.insert(stages.end(), kernelStages.begin(), kernelStages.end());
  command->add_option("--emit", own.emit, "Print the IR after this stage instead, or the kernels")
      ->type_name("STAGE")
      ->check(CLI::IsMember(stages));
  auto addList = [&](const char *name, auto &values, const char *type, const char *description) {
    command->add_option(name, values, description)->type_name(type)->allow_extra_args(false);
  };
  addList("--load-pass-plugin", own.passPlugins, "FILE", "A library of MLIR passes");
  addList("--load-dialect-plugin", own.dialectPlugins, "FILE", "A library of MLIR dialects");
  addList("--passes-after", own.passesAfter, "STAGE=PASSES",
          "Run these too, written as in an MLIR pass pipeline");
  addLayoutOptions(*command, arguments);
  command->callback([&] { compile(arguments, own); });
}

void addPlanCommand(CLI::App &app, RecipeArguments &arguments) {
  struct Options {
    size_t count = 5;
    bool json = false;
  };
  auto options = std::make_shared<Options>();
  CLI::App *command = addRecipeCommand(
      app, arguments, "plan", "Rank the layouts that fit; needs no weights, data or device",
      "  lfc plan recipe.yaml target=cuda:h100 --devices 64\n"
      "  lfc plan recipe.yaml --devices 64 parallel.tp=8    # what the command sets is kept\n"
      "  lfc plan recipe.yaml --devices 64 --cluster runs/profiled --json");
  addLayoutOptions(*command, arguments);
  command->add_option("--top", options->count, "How many layouts to list")
      ->check(CLI::Range(1, 20))
      ->capture_default_str()
      ->type_name("N");
  command->add_flag("--json", options->json, "Print JSON instead of a table");
  command->callback([&arguments, options] { plan(arguments, options->count, options->json); });
}

void addUpgradeCommand(CLI::App &app) {
  auto arguments = std::make_shared<RecipeArguments>();
  CLI::App *command = app.add_subcommand(
      "upgrade", "Compile an earlier release's artifact or staged folder again, for this one");
  command->footer("Example:\n  lfc upgrade staged");
  command->add_option("ARTIFACT", arguments->file, "X.lfc, or a staged folder")
      ->required()
      ->type_name("");
  command
      ->add_option("KEY=VALUE", arguments->settings, "Recipe keys, such as a path that has moved")
      ->type_name("");
  command->callback([arguments] { upgrade(arguments->file, arguments->settings); });
}

void addInspectCommand(CLI::App &app) {
  struct Options {
    std::string artifact;
    std::optional<std::string> cluster, page;
    bool json = false;
  };
  auto options = std::make_shared<Options>();
  CLI::App *command = app.add_subcommand(
      "inspect", "Show an artifact's memory, traffic, schedule, kernels and predicted step time");
  command->footer("Examples:\n"
                  "  lfc inspect gpt2.lfc --json\n"
                  "  lfc inspect big.lfc --cluster cluster.yaml --html big.html");
  command->add_option("ARTIFACT", options->artifact, "X.lfc, or a staged folder")
      ->required()
      ->type_name("");
  command->add_flag("--json", options->json, "Print JSON instead of a table");
  command
      ->add_option("--html", options->page, "Write a page with the timeline and the memory drawn")
      ->type_name("FILE")
      ->excludes("--json");
  command->add_option("--cluster", options->cluster, clusterHelp)->type_name("FILE");
  command->callback(
      [options] { inspect(options->artifact, options->cluster, options->json, options->page); });
}

void addReportCommand(CLI::App &app) {
  struct Options {
    std::vector<std::string> runs;
    std::string page = "report.html";
  };
  auto options = std::make_shared<Options>();
  CLI::App *command = app.add_subcommand("report", "Plot the metrics of runs on one HTML page");
  command->footer("Example:\n  lfc report runs/adamw runs/muon -o compared.html");
  command->add_option("OUTPUT", options->runs, "The runs' folders")->required()->type_name("");
  command->add_option("-o,--output,--html", options->page, "The page")
      ->capture_default_str()
      ->type_name("FILE");
  command->callback([options] { report(options->runs, options->page); });
}

void addKeysCommand(CLI::App &app) {
  auto names = std::make_shared<std::vector<std::string>>();
  CLI::App *command = app.add_subcommand("keys", "List the recipe's keys, with their defaults");
  command->footer("Example:\n  lfc keys optimizer checkpoint.every\n\n"
                  "A key marked ▸ is read at run time, so changing it compiles nothing.");
  command->add_option("KEY", *names, "Just these keys or sections")->type_name("");
  command->callback([names] { fmt::print("{}", recipe::describeKeys(*names)); });
}

void addModelsCommand(CLI::App &app) {
  CLI::App *command = app.add_subcommand("models", "List the families of models");
  command->footer("Example:\n  lfc models | grep -i experts");
  command->callback([] {
    fmt::print("| `model_type` | What it is | Checked against |\n|---|---|---|\n");
    for (const models::Family &family : models::families())
      fmt::print("| `{}` | {} | {} |\n", family.modelType, family.summary,
                 family.reference == models::Family::Reference::Transformers ? "transformers"
                                                                             : "a PyTorch model");
  });
}

void addTargetsCommand(CLI::App &app, conformance::TargetOptions &options, int &status) {
  CLI::App *command = app.add_subcommand(
      "targets", "List targets and this machine's devices, show a target, or check one");
  command->footer("Examples:\n"
                  "  lfc targets\n"
                  "  lfc targets rocm:mi300x > my-gpu.yaml\n"
                  "  lfc targets --check my-gpu.yaml -o report.json\n"
                  "  lfc targets --check cuda:sm_90 --stage suite");
  CLI::Option *name =
      command->add_option("TARGET", options.target, "Print its description")->type_name("");
  CLI::Option *check =
      command->add_flag("--check")->description("Run the conformance suite on TARGET")->needs(name);
  command->add_option("-o,--output", options.run.report, "The report; conformance.json by default")
      ->type_name("FILE")
      ->needs(check);
  command->add_option("--only", options.run.only, "Just these checks, with commas between")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name("NAMES")
      ->needs(check);
  command->add_flag("--compile-only", options.compileOnly, "Needs no GPU")->needs(check);
  command->add_option("--stage", options.stage, "Do not run, but fill a folder for lfc-run --check")
      ->type_name("DIR")
      ->needs(check)
      ->excludes("--compile-only", "--output");
  command->callback([&, check] {
    if (*check)
      status = conformance::checkTarget(thisProgram(), options) ? exitDone : exitFailed;
    else
      fmt::print("{}", options.target.empty() ? listTargets() : showTarget(options.target));
  });
}

constexpr const char *megatronGroup = "With --format megatron";

void addMegatronOptions(CLI::App &command, MegatronLayout &layout) {
  auto addDegree = [&](const char *name, int64_t &degree, const char *description) {
    command.add_option(name, degree, description)
        ->check(CLI::Range(1, 999).description(""))
        ->type_name("N")
        ->group(megatronGroup);
  };
  addDegree("--tp", layout.tp, "Tensor ranks");
  addDegree("--pp", layout.pp, "Pipeline ranks");
  addDegree("--chunks", layout.chunks, "Virtual stages of each pipeline rank");
  addDegree("--ep", layout.ep, "Expert ranks");
  addDegree("--expert-tp", layout.expertTp, "Ranks that share an expert; --tp by default");
  command.add_option("--layers", layout.layers, "Each stage's count of layers: 3,4,4,1")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::Range(0, 1024).description(""))
      ->type_name("LIST")
      ->group(megatronGroup);
  command
      .add_option("--padded-vocab-size", layout.paddedVocabulary,
                  "The embedding's rows; by default the fewest that --tp divides")
      ->check(CLI::Range(1, 1 << 24).description(""))
      ->type_name("N")
      ->group(megatronGroup);
  command.add_option("--spec", layout.spec, "Whose layers will load it: te is Transformer Engine")
      ->check(CLI::IsMember({"te", "local", "mindspeed"}))
      ->capture_default_str()
      ->group(megatronGroup);
  command.add_flag("--grouped-experts", layout.groupedExperts, "For --moe-grouped-gemm")
      ->group(megatronGroup);
  command
      .add_flag("--allow-mismatch", layout.allowsMismatch, "Go on where its outputs would differ")
      ->group(megatronGroup);
}

void addExportCommand(CLI::App &app, ExportOptions &options) {
  CLI::App *command = app.add_subcommand(
      "export", "Write a folder to serve or for Megatron, with any adapter merged");
  command->footer("Examples:\n"
                  "  lfc export runs/sft -o models/tuned\n"
                  "  lfc export runs/base -o checkpoints/base --format megatron --tp 2 --pp 4");
  command->add_option("RUN", options.run, "A run, a checkpoint or a PEFT folder")
      ->required()
      ->type_name("");
  command->add_option("-o,--output", options.output, "A new or empty folder")
      ->required()
      ->type_name("DIR");
  command->add_option("--dtype", options.type, "Of the weights; auto rounds nothing")
      ->check(CLI::IsMember({"auto", "bf16", "f16", "f32"}))
      ->capture_default_str();
  command->add_flag("--adapter", options.adapterAlone, "Do not merge, but write the adapter alone");
  command->add_option("--base", options.base, "An adapter's base, if not the one that it names")
      ->type_name("MODEL");
  command->add_option("--format", options.format, "See docs/megatron.md")
      ->check(CLI::IsMember({"huggingface", "megatron"}))
      ->capture_default_str();
  addMegatronOptions(*command, options.layout);
  command->callback([&options, command] {
    for (const CLI::Option *option : command->get_options())
      if (*option && option->get_group() == megatronGroup && options.format != "megatron")
        throw InputError("{} is for a Megatron checkpoint; add --format megatron, or leave it out",
                         option->get_name());
    exportModel(options);
  });
}

void checkCommandName(const CLI::App &app, const std::string &name) {
  std::vector<std::string> names;
  for (const CLI::App *command : app.get_subcommands({}))
    names.push_back(command->get_name());
  if (!name.starts_with('-') && std::ranges::count(names, name) == 0)
    throw InputError("unknown command `{}`; the commands are {}", name, fmt::join(names, ", "));
}

int run(int argc, char **argv) {
  CLI::App app("Compiles a language model's training step ahead of time, and runs it.", "lfc");
  app.set_version_flag("--version", "lfc " LFC_VERSION);
  app.require_subcommand(1);
  app.footer("Example:\n"
             "  lfc train examples/gpt2.yaml data.path=book.txt\n\n"
             "`lfc COMMAND --help` says more. Exit status: 0 done, 1 failed, 2 bad usage or "
             "input,\n75 saved but unfinished.");

  RecipeArguments arguments;
  std::optional<std::string> stageFolder, output;
  bool profile = false;

  CLI::App *command = addRecipeCommand(
      app, arguments, "train", "Fetch, tokenize and compile what is missing, then train or resume",
      "  lfc train examples/gpt2.yaml data.path=book.txt\n"
      "  lfc train examples/gpt2.yaml data.path=books/ steps=500 optimizer.lr=1e-4\n"
      "  lfc train examples/gpt2.yaml data.path=book.txt target=cuda:sm_90 --stage job");
  command->add_option("--stage", stageFolder, "Do not train, but fill a movable folder for lfc-run")
      ->type_name("DIR");
  command->add_flag("--profile", profile, "Do not train, but time each command of a few steps")
      ->excludes("--stage");
  addLayoutOptions(*command, arguments);
  command->callback([&] { train(arguments, stageFolder, profile); });

  CompileArguments compiling;
  addCompileCommand(app, arguments, compiling);

  command = addRecipeCommand(app, arguments, "prepare",
                             "Tokenize the recipe's data, and print each set's prefix",
                             "  lfc prepare examples/gpt2.yaml data.path=books/ -o tokens/books\n"
                             "  lfc prepare examples/sft.yaml data.path=chats.jsonl --show 3");
  command->add_option("-o,--output", output, "Write the token files there")->type_name("PREFIX");
  int64_t show = 0;
  command->add_option("--show", show, "Print so many samples, with the tokens that count marked")
      ->check(CLI::PositiveNumber)
      ->type_name("N");
  command->callback([&] { prepare(arguments, output, show); });

  ExportOptions exporting;
  addExportCommand(app, exporting);
  std::vector<std::string> afterDashes;
  addImportCommand(app, afterDashes);
  addGenerateCommand(app);
  addEvalCommand(app);

  addPlanCommand(app, arguments);
  addInspectCommand(app);
  addUpgradeCommand(app);
  addReportCommand(app);
  addKeysCommand(app);
  addModelsCommand(app);

  int status = exitDone;
  conformance::TargetOptions suite;
  addTargetsCommand(app, suite, status);

  if (argc < 2) {
    fmt::print(stderr, "{}", app.help());
    return exitBadInput;
  }
  checkCommandName(app, argv[1]);
  // Even after these dashes, CLI11 would take a script's flags for lfc's own.
  if (char **dashes = std::find(argv, argv + argc, std::string_view("--"));
      argv[1] == std::string_view("import") && dashes != argv + argc) {
    afterDashes.assign(dashes + 1, argv + argc);
    argc = static_cast<int>(dashes - argv);
  }
  if (argv[1] == std::string_view("compile")) {
    auto isMlirFlag = [](std::string_view word) { return word.starts_with("--mlir-"); };
    std::copy_if(argv, argv + argc, std::back_inserter(compiling.mlirFlags), isMlirFlag);
    argc = static_cast<int>(std::remove_if(argv, argv + argc, isMlirFlag) - argv);
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success &helpOrVersion) {
    return app.exit(helpOrVersion);
  } catch (const CLI::ParseError &error) {
    throw InputError("{}; see lfc {}--help", error.what(),
                     argv[1][0] == '-' ? "" : argv[1] + std::string(" "));
  }
  return status;
}

} // namespace
} // namespace lfc::driver

int main(int argc, char **argv) {
  return lfc::runProgram("lfc", [&] {
    lfc::cleanUpOnSignals();
    return lfc::driver::run(argc, argv);
  });
}
