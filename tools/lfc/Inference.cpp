// `lfc generate` and `lfc eval`: compile the model, and hand over to the Python package, which
// turns text into the requests that `lfc-run --serve` answers.

#include "runtime/support/Json.h"
#include "tools/lfc/Commands.h"
#include "tools/lfc/Process.h"
#include "tools/lfc/Serving.h"

namespace lfc::driver {
namespace {

constexpr int64_t mostSequences = 1 << 12, mostTokens = 1 << 24;

/// Flags that become the fields of a request.
struct Request {
  explicit Request(const CommandLine &line) : line(line) {
    line.option("MODEL", serving.model, "A run, a checkpoint, an adapter, a folder or a hub name")
        ->required();
    line.option(
        "SETTINGS", serving.settings,
        "KEY=VALUE: target, precision, kernels, parallel.tp, memory_limit, model_overrides");
    line.option("--base MODEL", serving.base, "An adapter's base, if not the one that it names");
    line.option("--batch", batch, "Sequences at a time")
        ->check(CLI::Range(int64_t{1}, mostSequences));
    line.option("--length", serving.length,
                "The most tokens of a sequence; the model's own up to 4096")
        ->check(CLI::Range(int64_t{1}, mostTokens));
    flag("--chat", "chat", "Put prompts into the chat template");
    line.option("--template FILE", serving.chatTemplate, "A chat template other than the model's");
    line.option("--template-arguments YAML", serving.templateArguments,
                "Such as '{enable_thinking: false}'");
  }

  void flag(const char *name, const char *field, const char *help) {
    fields[field] = false;
    line.app.add_flag_callback(name, [this, field] { fields[field] = true; }, help);
  }

  template <typename Value>
  CLI::Option *option(const char *usage, const char *field, const json &fallback,
                      const char *help) {
    fields[field] = fallback;
    CLI::Option *added = line.callback<Value>(
        usage, [this, field](const Value &value) { fields[field] = value; }, help);
    return fallback.is_number() ? added->default_str(fallback.dump()) : added;
  }

  /// For a flag that may come several times.
  void list(const char *usage, const char *field, const char *help) {
    fields[field] = json::array();
    auto add = [this, field](const std::string &value) { fields[field].push_back(value); };
    line.callback<std::string>(usage, add, help)->trigger_on_parse();
  }

  /// Returns only where it just compiles.
  void run(int64_t defaultBatch) {
    serving.batch = batch.value_or(defaultBatch);
    if (artifact)
      return compileServer(serving, *artifact);
    fields.update(prepareServer(serving, fields));
    becomePython({line.app.get_name(), requestText(fields)});
  }

  const CommandLine &line;
  json fields;
  ServingOptions serving;
  std::optional<int64_t> batch;
  std::optional<std::string> artifact;
};

} // namespace

void generateCommand(CommandLine &line) {
  Request own(line);
  line.examples("  lfc generate openai-community/gpt2 --prompt 'Once upon a time'\n"
                "  lfc generate runs/sft --chat --temperature 0.7 --top-p 0.9");
  own.list("-p,--prompt", "prompts", "A prompt; there may be several. With none, standard input");
  own.option<std::string>("--prompts FILE", "prompt_file", nullptr, "A prompt a line, or JSONL");
  own.list("--image FILE", "images", "An image that each prompt begins with; there may be several");
  line.option("--patches", own.serving.patches,
              "The most patches of a prompt's images; by default what the prompts need")
      ->check(CLI::Range(int64_t{0}, mostTokens));
  own.option<std::string>("--system", "system", nullptr, "A system message, with --chat");
  own.option<int64_t>("--max-tokens", "max_tokens", 256, "The most new tokens of a reply");
  own.option<double>("--temperature", "temperature", 0, "0 takes the likeliest token");
  own.option<int64_t>("--top-k", "top_k", 0, "Draw among the likeliest so many; 0 for all");
  own.option<double>("--top-p", "top_p", 1, "And among the fewest that have this probability");
  own.option<int64_t>("--seed", "seed", 0, "Of the draws");
  own.list("--stop", "stop", "A text at which a reply ends; there may be several");
  own.flag("--json", "json", "Print a line of JSON for each prompt");
  line.option("--compile-to FILE", own.artifact,
              "Generate nothing, but write an artifact for lfc-run --serve")
      ->excludes("--prompt", "--prompts", "--chat", "--image");
  line.parse();
  constexpr int64_t usual = 8;
  own.run(own.fields["prompt_file"].is_null()
              ? std::clamp<int64_t>(own.fields["prompts"].size(), 1, usual)
              : usual);
}

void rewardModelCommand(CommandLine &line) {
  ServingOptions serving{.batch = 4, .takesRewardModels = true};
  line.option("MODEL", serving.model, "A reward model")->required();
  line.option("LENGTH", serving.longest, "The most tokens that it may have to read")->required();
  line.parse();
  fmt::print("{}", requestText(prepareRewardModel(serving)));
}

void evalCommand(CommandLine &line) {
  Request own(line);
  own.serving.rewinds = true; // from one question to the examples that the next shares with it
  line.examples("  lfc eval runs/gpt2 --perplexity held-out.txt\n"
                "  lfc eval runs/sft --tasks mmlu,gsm8k --shots 5 --data copies/ -o scores.json");
  own.list("--perplexity FILE", "perplexity", "A text; there may be several");
  own.option<std::vector<std::string>>("--tasks NAMES", "tasks", json::array(),
                                       "The harness's tasks, with commas between")
      ->delimiter(',');
  own.option<std::string>("--data DIR", "data", nullptr, "Local copies of the tasks' data");
  own.option<std::string>("--include DIR", "task_folder", nullptr, "Tasks of your own");
  own.option<int64_t>("--shots", "shots", nullptr,
                      "Examples in each prompt; by default the task's own");
  own.option<int64_t>("--limit", "limit", nullptr, "The most records of each task");
  own.flag("--run-code", "run_code", "Let a task run the code that the model writes");
  own.option<std::string>("-o,--output FILE", "output", nullptr, "All results, as JSON");
  line.parse();
  if (own.fields["perplexity"].empty() && own.fields["tasks"].empty())
    throw InputError("there is nothing to measure; add --perplexity FILE or --tasks NAMES");
  own.run(4);
}

} // namespace lfc::driver
