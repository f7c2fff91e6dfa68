#include "tools/lfc/Inference.h"

#include "runtime/support/Error.h"
#include "tools/lfc/Process.h"
#include "tools/lfc/Serving.h"

#include <nlohmann/json.hpp>

namespace lfc::driver {
using nlohmann::json;
namespace {

constexpr int64_t mostSequences = 1 << 12, mostTokens = 1 << 24;

/// A command whose flags become the fields of a request.
class RequestCommand {
public:
  RequestCommand(CLI::App &app, const std::string &name, const std::string &description,
                 const std::string &examples)
      : command(app.add_subcommand(name, description)->footer("Examples:\n" + examples)) {
    command
        ->add_option("MODEL", serving.model,
                     "A run, a checkpoint, an adapter, a folder or a hub name")
        ->required()
        ->type_name("");
    command
        ->add_option("SETTINGS", serving.settings,
                     "KEY=VALUE: target, precision, parallel.tp, memory_limit, model_overrides")
        ->type_name("");
    command->add_option("--base", serving.base, "An adapter's base, if not the one that it names")
        ->type_name("MODEL");
    command->add_option("--batch", batch, "Sequences at a time")
        ->check(CLI::Range(int64_t{1}, mostSequences));
    command
        ->add_option("--length", serving.length,
                     "The most tokens of a sequence; the model's own up to 4096")
        ->check(CLI::Range(int64_t{1}, mostTokens));
    flag("--chat", "chat", "Put prompts into the chat template");
    command
        ->add_option("--template", serving.chatTemplate, "A chat template other than the model's")
        ->type_name("FILE");
    command
        ->add_option("--template-arguments", serving.templateArguments,
                     "Such as '{enable_thinking: false}'")
        ->type_name("YAML");
  }

  void flag(const std::string &name, const char *field, const std::string &description) {
    fields[field] = false;
    command->add_flag_callback(name, [this, field] { fields[field] = true; }, description);
  }

  template <typename Value>
  CLI::Option *option(const std::string &name, const char *field, const json &fallback,
                      const std::string &description) {
    fields[field] = fallback;
    CLI::Option *added = command->add_option_function<Value>(
        name, [this, field](const Value &value) { fields[field] = value; }, description);
    return fallback.is_number() ? added->default_str(fallback.dump()) : added;
  }

  /// For a flag that may come several times.
  CLI::Option *list(const std::string &name, const char *field, const std::string &description) {
    fields[field] = json::array();
    return command
        ->add_option_function<std::string>(
            name, [this, field](const std::string &value) { fields[field].push_back(value); },
            description)
        ->trigger_on_parse();
  }

  /// Returns only where it just compiles.
  void run(int64_t defaultBatch) {
    serving.batch = batch.value_or(defaultBatch);
    if (artifact)
      return compileServer(serving, *artifact);
    fields.update(prepareServer(serving, fields));
    becomePython({command->get_name(), requestText(fields)});
  }

  CLI::App *const command;
  json fields;
  std::optional<std::string> artifact;
  ServingOptions serving;

private:
  std::optional<int64_t> batch;
};

} // namespace

void addGenerateCommand(CLI::App &app) {
  auto own = std::make_shared<RequestCommand>(
      app, "generate", "Continue prompts, or chat",
      "  lfc generate openai-community/gpt2 --prompt 'Once upon a time'\n"
      "  lfc generate runs/sft --chat --temperature 0.7 --top-p 0.9");
  own->list("-p,--prompt", "prompts", "A prompt; there may be several. With none, standard input");
  own->option<std::string>("--prompts", "prompt_file", nullptr, "A prompt a line, or JSONL")
      ->type_name("FILE");
  own->list("--image", "images", "An image that each prompt begins with; there may be several")
      ->type_name("FILE");
  own->command
      ->add_option("--patches", own->serving.patches,
                   "The most patches of a prompt's images; by default what the prompts need")
      ->check(CLI::Range(int64_t{0}, mostTokens));
  own->option<std::string>("--system", "system", nullptr, "A system message, with --chat");
  own->option<int64_t>("--max-tokens", "max_tokens", 256, "The most new tokens of a reply");
  own->option<double>("--temperature", "temperature", 0, "0 takes the likeliest token");
  own->option<int64_t>("--top-k", "top_k", 0, "Draw among the likeliest so many; 0 for all");
  own->option<double>("--top-p", "top_p", 1, "And among the fewest that have this probability");
  own->option<int64_t>("--seed", "seed", 0, "Of the draws");
  own->list("--stop", "stop", "A text at which a reply ends; there may be several");
  own->flag("--json", "json", "Print a line of JSON for each prompt");
  own->command
      ->add_option("--compile-to", own->artifact,
                   "Generate nothing, but write an artifact for lfc-run --serve")
      ->type_name("FILE")
      ->excludes("--prompt", "--prompts", "--chat", "--image");
  own->command->callback([own] {
    constexpr int64_t usual = 8;
    own->run(own->fields["prompt_file"].is_null()
                 ? std::clamp<int64_t>(own->fields["prompts"].size(), 1, usual)
                 : usual);
  });
}

void addEvalCommand(CLI::App &app) {
  auto own = std::make_shared<RequestCommand>(
      app, "eval", "Measure perplexity, or score tasks of lm-evaluation-harness",
      "  lfc eval runs/gpt2 --perplexity held-out.txt\n"
      "  lfc eval runs/sft --tasks mmlu,gsm8k --shots 5 --data copies/ -o scores.json");
  own->list("--perplexity", "perplexity", "A text; there may be several")->type_name("FILE");
  own->option<std::vector<std::string>>("--tasks", "tasks", json::array(),
                                        "The harness's tasks, with commas between")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name("NAMES");
  own->option<std::string>("--data", "data", nullptr, "Local copies of the tasks' data")
      ->type_name("DIR");
  own->option<std::string>("--include", "task_folder", nullptr, "Tasks of your own")
      ->type_name("DIR");
  own->option<int64_t>("--shots", "shots", nullptr,
                       "Examples in each prompt; by default the task's own");
  own->option<int64_t>("--limit", "limit", nullptr, "The most records of each task");
  own->flag("--run-code", "run_code", "Let a task run the code that the model writes");
  own->option<std::string>("-o,--output", "output", nullptr, "All results, as JSON")
      ->type_name("FILE");
  own->command->callback([own] {
    if (own->fields["perplexity"].empty() && own->fields["tasks"].empty())
      throw InputError("there is nothing to measure; add --perplexity FILE or --tasks NAMES");
    own->run(4);
  });
}

} // namespace lfc::driver
