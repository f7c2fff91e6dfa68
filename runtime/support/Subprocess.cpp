#include "runtime/support/Subprocess.h"

#include "runtime/support/Error.h"
#include "runtime/support/File.h"
#include "runtime/support/Interruption.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <thread>

namespace lfc {

Ended runCommand(std::vector<std::string> command, std::optional<std::chrono::seconds> limit,
                 const std::filesystem::path &input) {
  std::vector<char *> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string &argument : command)
    arguments.push_back(argument.data());
  arguments.push_back(nullptr);

  // A file, unlike a pipe, does not keep us waiting for whatever the program leaves running.
  TemporaryFolder folder;
  std::string log = folder / "output";
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, input.c_str(), O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  int error = posix_spawnp(&child, arguments.front(), &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error)
    throw InputError("{} does not start: {}", command.front(), std::strerror(error));

  listLeftover(child);
  int status = 0;
  auto start = std::chrono::steady_clock::now();
  for (pid_t ended = 0; (ended = waitpid(child, &status, WNOHANG)) != child;) {
    if (int cause = errno; ended < 0 && cause != EINTR) {
      unlistLeftover(child);
      throw RunError("lost track of {}: {}", command.front(), std::strerror(cause));
    }
    if (limit && std::chrono::steady_clock::now() - start > *limit)
      kill(child, SIGKILL);
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  unlistLeftover(child);
  return {WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status), readFile(log)};
}

std::optional<std::string> findProgram(const std::string &name) {
  auto runs = [](const std::string &file) {
    return isFile(file) && access(file.c_str(), X_OK) == 0;
  };
  if (name.find('/') != std::string::npos)
    return runs(name) ? std::optional(name) : std::nullopt;
  const char *path = std::getenv("PATH");
  std::istringstream folders(path ? path : "");
  for (std::string folder; std::getline(folders, folder, ':');)
    if (std::string file = std::filesystem::path(folder) / name; !folder.empty() && runs(file))
      return file;
  return std::nullopt;
}

TemporaryFolder::TemporaryFolder() {
  const char *parent = std::getenv("TMPDIR");
  std::string name = fmt::format("{}/lfc-XXXXXX", parent && *parent ? parent : "/tmp");
  if (!mkdtemp(name.data()))
    throw InputError("cannot make the temporary folder {}: {}; set TMPDIR to a writable one", name,
                     std::strerror(errno));
  path = std::filesystem::absolute(name);
  listLeftover(path);
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
  unlistLeftover(path);
}

} // namespace lfc
