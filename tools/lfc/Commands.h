// lfc's commands. Each declares its flags, parses the command line, and does its work. They throw
// InputError and RunError.

#pragma once

#include "tools/lib/Program.h"

#include <CLI/CLI.hpp>

namespace lfc::driver {

struct CommandLine {
  void examples(const std::string &lines) const {
    app.footer((lines.find("\n  lfc ") == std::string::npos ? "Example:\n" : "Examples:\n") +
               lines);
  }

  /// `usage` is an operand's name, or a flag with what the help calls its value: `-o,--output DIR`.
  template <typename Value>
  CLI::Option *option(const std::string &usage, Value &value, const std::string &help) const {
    return named(app.add_option(flagOf(usage), value, help), usage);
  }
  /// The same for a flag whose values go to a function.
  template <typename Value>
  CLI::Option *callback(const std::string &usage, const std::function<void(const Value &)> &take,
                        const std::string &help) const {
    return named(app.add_option_function<Value>(flagOf(usage), take, help), usage);
  }
  CLI::Option *flag(const std::string &name, bool &value, const std::string &help) const {
    return app.add_flag(name, value, help);
  }

  void parse() const { app.get_parent()->parse(std::vector(arguments.rbegin(), arguments.rend())); }

  CLI::App &app;
  std::vector<std::string> arguments; ///< those after the program's name
  int status = exitDone;

private:
  static std::string flagOf(const std::string &usage) { return usage.substr(0, usage.find(' ')); }
  static CLI::Option *named(CLI::Option *option, const std::string &usage) {
    if (size_t space = usage.find(' '); space != std::string::npos)
      return option->type_name(usage.substr(space + 1))->allow_extra_args(false);
    return option->get_positional() ? option->type_name("") : option;
  }
};

inline constexpr const char *clusterHelp =
    "Rates and links: a YAML file, or the output folder of --profile; see docs/planning.md";

/// Returns only where it stages: otherwise this process becomes lfc-run.
void trainCommand(CommandLine &line);
void compileCommand(CommandLine &line);
void prepareCommand(CommandLine &line);
void planCommand(CommandLine &line);
void exportCommand(CommandLine &line);
void importCommand(CommandLine &line);
void generateCommand(CommandLine &line);
void evalCommand(CommandLine &line);
/// For the workers of `grpo.rewards`, and not listed in the help.
void rewardModelCommand(CommandLine &line);
void upgradeCommand(CommandLine &line);
void modelsCommand(CommandLine &line);
void targetsCommand(CommandLine &line);

} // namespace lfc::driver
