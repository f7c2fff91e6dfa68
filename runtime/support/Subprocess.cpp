#include "runtime/support/Subprocess.h"

#include "runtime/support/Pulse.h"

#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <thread>

namespace lfc {
namespace {

/// The result points into `strings`.
std::vector<char *> nullTerminated(std::vector<std::string> &strings) {
  std::vector<char *> pointers(strings.size() + 1);
  std::ranges::transform(strings, pointers.begin(), [](std::string &each) { return each.data(); });
  return pointers;
}

/// This process's, as the options change it.
std::vector<std::string> environmentFor(const SpawnOptions &options) {
  auto nameOf = [](std::string_view variable) { return variable.substr(0, variable.find('=')); };
  std::vector<std::string> variables(options.variable.empty() ? 0 : 1, options.variable);
  for (char **each = environ; *each; ++each)
    if (nameOf(*each) != nameOf(options.variable) &&
        std::ranges::count(options.hidden, nameOf(*each)) == 0)
      variables.emplace_back(*each);
  return variables;
}

fs::path makeTemporaryFolder() {
  const char *parent = std::getenv("TMPDIR");
  std::string name = fmt::format("{}/lfc-XXXXXX", parent && *parent ? parent : "/tmp");
  if (!mkdtemp(name.data()))
    throw InputError("cannot make the temporary folder {}: {}; set TMPDIR to a writable one", name,
                     std::strerror(errno));
  return fs::absolute(name);
}

pid_t spawnBetween(const Descriptor &input, std::vector<std::string> command,
                   const Descriptor &output, const SpawnOptions &options) {
  std::vector<std::string> variables = environmentFor(options);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, input.get(), STDIN_FILENO);
  if (!options.sharesErrors)
    posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  if (options.detachedMask) {
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
    posix_spawnattr_setsigmask(&attributes, &*options.detachedMask);
  }
  pid_t child = 0;
  int error = posix_spawnp(&child, command.front().c_str(), &actions, &attributes,
                           nullTerminated(command).data(), nullTerminated(variables).data());
  posix_spawn_file_actions_destroy(&actions);
  posix_spawnattr_destroy(&attributes);
  if (error)
    throw NotStarted(command.front(), std::strerror(error));
  return child;
}

} // namespace

MemoryFile::MemoryFile(std::string_view content) : Descriptor(memfd_create("lfc", MFD_CLOEXEC)) {
  if (!*this || pwrite(get(), content.data(), content.size(), 0) != std::ssize(content))
    throw RunError("cannot make a file in memory: {}", std::strerror(errno));
}

pid_t spawn(std::vector<std::string> command, const MemoryFile &output,
            const SpawnOptions &options) {
  return spawnBetween(MemoryFile(options.input), std::move(command), output, options);
}

Coprocess::Coprocess(std::vector<std::string> command, std::vector<std::string> hiddenVariables) {
  std::array<int, 2> ends = {};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw RunError("cannot make a socket: {}", std::strerror(errno));
  socket = Descriptor(ends[0]);
  const Descriptor theirs(ends[1]);
  SpawnOptions options{.sharesErrors = true, .hidden = std::move(hiddenVariables)};
  sigemptyset(&options.detachedMask.emplace());
  child = spawnBetween(theirs, std::move(command), theirs, options);
}

Coprocess::~Coprocess() {
  constexpr int patienceMilliseconds = 3000;
  shutdown(socket.get(), SHUT_WR);
  pollfd ending{socket.get(), POLLIN, 0};
  poll(&ending, 1, patienceMilliseconds);
  kill(-child, SIGKILL);
  waitpid(child, nullptr, 0);
}

std::optional<std::string> Coprocess::ask(std::string line) {
  line += '\n';
  for (std::string_view rest = line; !rest.empty();) {
    ssize_t sent = send(socket.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR)
      return std::nullopt;
    rest.remove_prefix(std::max<ssize_t>(sent, 0));
  }
  std::string answer;
  for (std::vector<char> piece(1 << 16); !answer.ends_with('\n'); pulse::advance()) {
    if (pollfd waiting{socket.get(), POLLIN, 0}; poll(&waiting, 1, /*timeout=*/100) <= 0)
      continue;
    ssize_t count = recv(socket.get(), piece.data(), piece.size(), 0);
    if (count == 0 || (count < 0 && errno != EINTR))
      return std::nullopt;
    answer.append(piece.data(), std::max<ssize_t>(count, 0));
  }
  return answer;
}

Ended runCommand(const std::vector<std::string> &command, std::optional<std::chrono::seconds> limit,
                 const SpawnOptions &options) {
  MemoryFile output;
  pid_t child = listNewChild([&] { return spawn(command, output, options); }), ended = 0;
  int status = 0;
  auto start = std::chrono::steady_clock::now();
  while ((ended = TEMP_FAILURE_RETRY(waitpid(child, &status, limit ? WNOHANG : 0))) == 0) {
    if (std::chrono::steady_clock::now() - start > limit)
      kill(child, SIGKILL);
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  int cause = errno;
  unlistLeftover(child);
  if (ended < 0)
    throw RunError("lost track of {}: {}", command.front(), std::strerror(cause));
  int number = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  return {number ? 128 + number : WEXITSTATUS(status), number, output.content()};
}

void becomeCommand(std::vector<std::string> command) {
  std::fflush(nullptr);
  execvp(command.front().c_str(), nullTerminated(command).data());
  throw NotStarted(command.front(), std::strerror(errno));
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
    if (std::string file = fs::path(folder) / name; !folder.empty() && runs(file))
      return file;
  return std::nullopt;
}

TemporaryFolder::TemporaryFolder() : OwnedPath(makeTemporaryFolder()) {}

} // namespace lfc
