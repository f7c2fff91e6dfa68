#include "tools/lfc/Process.h"

#include "runtime/support/Error.h"
#include "runtime/support/Interruption.h"
#include "tools/lib/Program.h"

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <memory>

namespace lfc::driver {
namespace fs = std::filesystem;
namespace {

using File = std::unique_ptr<std::FILE, int (*)(std::FILE *)>;

/// Files, unlike pipes, need nobody to drain them while the child runs.
File scratchFile(std::string_view content) {
  File file(std::tmpfile(), std::fclose);
  if (!file || std::fwrite(content.data(), 1, content.size(), file.get()) != content.size() ||
      std::fseek(file.get(), 0, SEEK_SET) != 0)
    throw RunError("cannot write a temporary file: {}", std::strerror(errno));
  return file;
}

std::string contentOf(const File &file) {
  std::string content(size_t(lseek(fileno(file.get()), 0, SEEK_END)), '\0');
  if (pread(fileno(file.get()), content.data(), content.size(), 0) != ssize_t(content.size()))
    throw RunError("cannot read a temporary file: {}", std::strerror(errno));
  return content;
}

/// The result points into `strings`.
std::vector<char *> nullTerminated(std::vector<std::string> &strings) {
  std::vector<char *> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string &string : strings)
    pointers.push_back(string.data());
  pointers.push_back(nullptr);
  return pointers;
}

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

InputError noPython(int error) {
  return InputError("downloading and tokenizing need Python, and {} does not start: {}; run "
                    "scripts/setup.sh, or set LFC_PYTHON to an interpreter",
                    interpreter(), std::strerror(error));
}

std::string quotedBytes(std::string_view bytes) {
  std::string text = "\"";
  for (unsigned char byte : bytes)
    text += byte < ' ' || byte == '"' || byte == '\\' ? fmt::format("\\u{:04x}", byte)
                                                      : std::string(1, static_cast<char>(byte));
  return text + '"';
}

} // namespace

fs::path thisProgram() { return fs::read_symlink("/proc/self/exe"); }

std::string runPython(const std::vector<std::string> &arguments, std::string_view input) {
  std::vector<std::string> command = pythonCommand(arguments);
  File in = scratchFile(input), out = scratchFile("");

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, fileno(in.get()), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, fileno(out.get()), STDOUT_FILENO);
  pid_t child = 0;
  int error = posix_spawnp(&child, command.front().c_str(), &actions, nullptr,
                           nullTerminated(command).data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error)
    throw noPython(error);

  listLeftover(child);
  int status = 0;
  error = TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) < 0 ? errno : 0;
  unlistLeftover(child);
  if (error)
    throw RunError("lost track of {}: {}", command.front(), std::strerror(error));
  if (WIFSIGNALED(status))
    throw RunError("{} was ended by a signal: {}", command.front(), strsignal(WTERMSIG(status)));
  std::string output = contentOf(out);
  if (WEXITSTATUS(status) == exitDone)
    return output;
  if (output.empty())
    throw RunError("{} failed with status {}", command.front(), WEXITSTATUS(status));
  if (WEXITSTATUS(status) == exitBadInput)
    throw InputError("{}", output);
  throw RunError("{}", output);
}

std::string requestText(const nlohmann::json &request) {
  if (request.is_string())
    return quotedBytes(request.get_ref<const std::string &>());
  if (!request.is_structured())
    return request.dump();
  std::vector<std::string> members;
  for (const auto &item : request.items())
    members.push_back((request.is_object() ? quotedBytes(item.key()) + ":" : "") +
                      requestText(item.value()));
  return fmt::format("{}{}{}", request.is_object() ? '{' : '[', fmt::join(members, ","),
                     request.is_object() ? '}' : ']');
}

void becomePython(const std::vector<std::string> &arguments) {
  std::vector<std::string> command = pythonCommand(arguments);
  std::fflush(nullptr);
  execvp(command.front().c_str(), nullTerminated(command).data());
  throw noPython(errno);
}

void becomeRuntime(const std::vector<std::string> &arguments) {
  std::vector<std::string> command = {thisProgram().parent_path() / "lfc-run"};
  command.insert(command.end(), arguments.begin(), arguments.end());
  std::fflush(nullptr);
  execv(command.front().c_str(), nullTerminated(command).data());
  throw RunError("cannot start {}: {}; lfc needs lfc-run beside it", command.front(),
                 std::strerror(errno));
}

} // namespace lfc::driver
