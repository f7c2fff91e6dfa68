#include "tools/lfc/Process.h"

#include <cstring>

namespace lfc::driver {
namespace {

std::string interpreter() {
  if (const char *chosen = std::getenv("LFC_PYTHON"); chosen && *chosen)
    return chosen;
  // A build has an environment of its own, and pip puts lfc beside the Python that it serves.
  fs::path folder = thisProgram().parent_path();
  for (const fs::path &own : {folder.parent_path() / "venv/bin/python", folder / "python3"})
    if (fs::exists(own))
      return own;
  return "python3";
}

/// Started as a folder, Python imports nothing from the working directory.
std::vector<std::string> pythonCommand(std::vector<std::string> arguments) {
  fs::path installed = thisProgram().parent_path().parent_path() / "share/lfc/python";
  arguments.insert(arguments.begin(),
                   {interpreter(), fs::exists(installed) ? installed : fs::path(LFC_PYTHON_ROOT)});
  return arguments;
}

InputError noPython(const NotStarted &error) {
  return InputError("downloading and tokenizing need Python, and {}; run scripts/setup.sh, or set "
                    "LFC_PYTHON to an interpreter",
                    error.what());
}

/// Takes each byte of its strings for a character of Latin-1, which makes any of them valid text.
nlohmann::json fromLatin1(const nlohmann::json &value) {
  if (value.is_string()) {
    std::string text;
    for (unsigned char byte : value.get_ref<const std::string &>())
      text += byte < 0x80 ? std::string{char(byte)}
                          : std::string{char(0xC0 | byte >> 6), char(byte & 0xBF)};
    return text;
  }
  if (!value.is_structured())
    return value;
  nlohmann::json result(value.type());
  for (const auto &item : value.items())
    (value.is_array() ? result.emplace_back() : result[fromLatin1(item.key()).get<std::string>()]) =
        fromLatin1(item.value());
  return result;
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

// The library writes nothing but UTF-8, so the bytes pass through it as Latin-1.
std::string requestText(const nlohmann::json &request) {
  std::string text = fromLatin1(request).dump(), bytes;
  for (auto at = text.begin(); at != text.end(); ++at)
    bytes += *at == '\xC2' ? *++at : *at == '\xC3' ? char(*++at | 0x40) : *at;
  return bytes;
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
