#include "tools/lfc/Process.h"

#include "tools/lib/Python.h"

#include <cstring>

namespace lfc::driver {
namespace {

InputError noPython(const NotStarted &error) {
  return InputError("downloading and tokenizing need Python, and {}; run scripts/setup.sh, or set "
                    "LFC_PYTHON to an interpreter",
                    error.what());
}

} // namespace

std::string runPython(const std::vector<std::string> &arguments, std::string_view input) try {
  auto [status, signal, output] =
      runCommand(pythonCommand(arguments), {}, {.input = input, .sharesErrors = true});
  if (signal != 0)
    throw RunError("{} was ended by a signal: {}", interpreter(), strsignal(signal));
  if (status == exitDone)
    return output;
  if (output.empty())
    throw RunError("{} failed with status {}", interpreter(), status);
  if (status == exitBadInput)
    throw InputError("{}", output);
  throw RunError("{}", output);
} catch (const NotStarted &error) {
  throw noPython(error);
}

void becomePython(const std::vector<std::string> &arguments) try {
  becomeCommand(pythonCommand(arguments));
} catch (const NotStarted &error) {
  throw noPython(error);
}

void becomeRuntime(std::vector<std::string> arguments) try {
  arguments.insert(arguments.begin(), lfcRunProgram());
  becomeCommand(arguments);
} catch (const NotStarted &error) {
  throw RunError("cannot start {}: {}; lfc needs lfc-run beside it", arguments.front(),
                 error.reason);
}

} // namespace lfc::driver
