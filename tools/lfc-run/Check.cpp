#include "tools/lfc-run/Check.h"

#include "runtime/support/Subprocess.h"
#include "tools/lib/Program.h"
#include "tools/lib/conformance/Suite.h"

#include <sstream>

namespace lfc {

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

} // namespace lfc
