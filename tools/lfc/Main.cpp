// lfc: the table of commands, and those that only print what a library says.

#include "runtime/artifact/ArtifactFile.h"
#include "runtime/recipe/Keys.h"
#include "runtime/support/Cache.h"
#include "tools/lfc/Commands.h"
#include "tools/lib/report/Report.h"
#include "tools/lib/report/inspect/Inspect.h"

#include <fmt/ranges.h>

namespace lfc::driver {
namespace {

/// Writing a page must not cost anyone a file of another kind.
void writePage(const fs::path &file, const std::string &page) {
  std::error_code ignored;
  if (!file.has_filename() || fs::is_directory(file, ignored))
    throw InputError("{} is a folder; name a file for the page, such as page.html", file.string());
  if (fs::is_regular_file(file, ignored) && fs::file_size(file, ignored) > 0 &&
      file.extension() != ".html" && file.extension() != ".htm")
    throw InputError("{} exists and is no .html file; choose another name for the page",
                     file.string());
  publishFile(file, page);
  fmt::print(stderr, "wrote {}\n", file.string());
}

void inspectCommand(CommandLine &line) {
  std::string artifact;
  std::optional<std::string> cluster, page;
  bool asJson = false;
  line.examples("  lfc inspect gpt2.lfc --json\n"
                "  lfc inspect big.lfc --cluster cluster.yaml --html big.html");
  line.option("ARTIFACT", artifact, "X.lfc, or a staged folder")->required();
  line.flag("--json", asJson, "Print JSON instead of a table");
  line.option("--html FILE", page, "Write a page with the timeline and the memory drawn")
      ->excludes("--json");
  line.option("--cluster FILE", cluster, clusterHelp);
  line.parse();

  auto file = runtime::ArtifactFile::load(artifactAt(artifact));
  inspect::Facts facts(*file, cluster ? costs::ClusterFile::load(*cluster) : costs::ClusterFile());
  if (page)
    writePage(*page, describeAsPage(facts));
  else
    fmt::print("{}", asJson ? describeAsJson(facts) : describeAsTable(facts));
}

void reportCommand(CommandLine &line) {
  std::vector<std::string> runs;
  std::string page = "report.html";
  line.examples("  lfc report runs/adamw runs/muon -o compared.html");
  line.option("OUTPUT", runs, "The runs' folders")->required();
  line.option("-o,--output,--html FILE", page, "The page")->capture_default_str();
  line.parse();
  writePage(page, report::describeRuns(runs));
}

void keysCommand(CommandLine &line) {
  std::vector<std::string> names;
  line.examples("  lfc keys optimizer checkpoint.every\n\n"
                "A key marked ▸ is read at run time, so changing it compiles nothing.");
  line.option("KEY", names, "Just these keys or sections");
  line.parse();
  fmt::print("{}", recipe::describeKeys(names));
}

struct Command {
  const char *name;
  void (*run)(CommandLine &);
  const char *summary;
};

constexpr Command commands[] = {
    {"train", trainCommand, "Fetch, tokenize and compile what is missing, then train or resume"},
    {"compile", compileCommand, "Compile an artifact; needs no weights, data or device"},
    {"prepare", prepareCommand, "Tokenize the recipe's data, and print each set's prefix"},
    {"export", exportCommand, "Write a folder to serve or for Megatron, with any adapter merged"},
    {"import", importCommand, "Convert a Megatron or MindSpeed checkpoint, or launch script"},
    {"generate", generateCommand, "Continue prompts, or chat"},
    {"eval", evalCommand, "Measure perplexity, or score tasks of lm-evaluation-harness"},
    {"reward-model", rewardModelCommand, ""},
    {"plan", planCommand, "Rank the layouts that fit; needs no weights, data or device"},
    {"inspect", inspectCommand,
     "Show an artifact's memory, traffic, schedule, kernels and predicted step time"},
    {"upgrade", upgradeCommand,
     "Compile an earlier release's artifact or staged folder again, for this one"},
    {"report", reportCommand, "Plot the metrics of runs on one HTML page"},
    {"keys", keysCommand, "List the recipe's keys, with their defaults"},
    {"models", modelsCommand, "List the native families, or say how a model would be handled"},
    {"targets", targetsCommand,
     "List targets and this machine's devices, show a target, or check one"}};

int runLfc(const std::vector<std::string> &arguments) {
  CLI::App app("Compiles a language model's training step ahead of time, and runs it.", "lfc");
  app.set_version_flag("--version", "lfc " LFC_VERSION);
  app.require_subcommand(1);
  app.footer("Example:\n"
             "  lfc train examples/gpt2.yaml data.path=book.txt\n\n"
             "`lfc COMMAND --help` says more. Exit status: 0 done, 1 failed, 2 bad usage or "
             "input,\n75 saved but unfinished.");
  std::vector<std::string> names;
  for (const Command &command : commands) {
    CLI::App *added = app.add_subcommand(command.name, command.summary);
    if (*command.summary == '\0') // which only lfc's Python package calls
      added->group("");
    if (*command.summary != '\0' || (!arguments.empty() && arguments[0] == command.name))
      names.emplace_back(command.name);
  }
  if (arguments.empty()) {
    fmt::print(stderr, "{}", app.help());
    return exitBadInput;
  }
  bool startsWithFlag = arguments[0].starts_with('-');
  if (!startsWithFlag && std::ranges::count(names, arguments[0]) == 0)
    throw InputError("unknown command `{}`; the commands are {}", arguments[0],
                     fmt::join(names, ", "));
  try {
    auto name = std::ranges::find_first_of(arguments, names);
    if (name == arguments.end()) {
      app.parse(std::vector(arguments.rbegin(), arguments.rend())); // throws, for --help too
      return exitBadInput;
    }
    CommandLine line{*app.get_subcommand(*name), arguments};
    std::ranges::find(commands, *name, &Command::name)->run(line);
    return line.status;
  } catch (const CLI::Success &helpOrVersion) {
    return app.exit(helpOrVersion);
  } catch (const CLI::ParseError &error) {
    throw InputError("{}; see lfc {}--help", error.what(),
                     startsWithFlag ? "" : arguments[0] + " ");
  }
}

} // namespace
} // namespace lfc::driver

int main(int argc, char **argv) {
  return lfc::runProgram("lfc", [&] {
    lfc::cleanUpOnSignals();
    return lfc::driver::runLfc({argv + 1, argv + argc});
  });
}
