#include "runtime/launch/Supervisor.h"

#include "runtime/ranks/Launcher.h"
#include "runtime/ranks/SupervisorLink.h"
#include "runtime/support/Subprocess.h"

#include <poll.h>
#include <pthread.h>
#include <sys/signalfd.h>
#include <sys/timerfd.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <thread>

namespace lfc::runtime {
namespace {

int checked(int result, const char *action) {
  if (result < 0)
    throw RunError("cannot {} for the local ranks: {}", action, std::strerror(errno));
  return result;
}

sigset_t setOf(std::initializer_list<int> numbers) {
  sigset_t set;
  sigemptyset(&set);
  for (int number : numbers)
    sigaddset(&set, number);
  return set;
}

/// For this thread to read. A GPU's driver has started threads of its own, which block nothing, so
/// whichever takes one of the signals passes it on.
Descriptor divertSignals() {
  static std::atomic<pthread_t> reader;
  reader = pthread_self();
  sigset_t diverted = setOf({SIGINT, SIGTERM, SIGTSTP, SIGCHLD});
  if (!ignoresSignal(SIGHUP))
    sigaddset(&diverted, SIGHUP);
  pthread_sigmask(SIG_BLOCK, &diverted, nullptr);
  struct sigaction action{};
  action.sa_handler = [](int number) { pthread_kill(reader, number); };
  action.sa_flags = SA_RESTART;
  for (int number : {SIGINT, SIGTERM, SIGTSTP, SIGHUP, SIGCHLD})
    if (number == SIGCHLD || !ignoresSignal(number)) // or children would leave no status
      sigaction(number, &action, nullptr);
  return Descriptor(checked(signalfd(-1, &diverted, SFD_CLOEXEC | SFD_NONBLOCK), "watch signals"));
}

using namespace std::string_view_literals;
/// loopback/Bind.cpp as a shared object.
constexpr std::string_view loopbackBytes =
#include "runtime/launch/LoopbackLibrary.inc"
    ""sv;

void keepMpirunOnThisMachine() {
  // Inside an allocation, these would make it spread the ranks over the nodes.
  for (const char *name : {"SLURM_JOBID", "SLURM_JOB_ID", "SLURM_NODELIST", "PBS_JOBID"})
    unsetenv(name);
  for (auto [name, value] : {std::pair{"OMPI_MCA_plm", "isolated"},
                             {"OMPI_MCA_oob_tcp_if_include", "lo"},
                             {"OMPI_MCA_pml", "ob1"},
                             {"OMPI_MCA_btl", "self,vader"},
                             {"OMPI_MCA_odls_base_sigkill_timeout", "0"}})
    setenv(name, value, /*overwrite=*/0);
}

class Supervisor {
public:
  Supervisor(int count, std::optional<double> timeoutSeconds)
      : count(count), timeoutSeconds(timeoutSeconds) {
    clock = Descriptor(checked(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), "keep time"));
    itimerspec eachSecond = {{.tv_sec = 1}, {.tv_sec = 1}};
    checked(timerfd_settime(clock.get(), 0, &eachSecond, nullptr), "keep time");
    signals = divertSignals();

    // Bound without a name, it gets an abstract one, which leaves no file behind.
    listener = Descriptor(checked(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), "listen"));
    sockaddr_un address = {.sun_family = AF_UNIX};
    auto *generic = reinterpret_cast<sockaddr *>(&address);
    socklen_t length = sizeof address;
    checked(bind(listener.get(), generic, sizeof address.sun_family), "listen");
    checked(listen(listener.get(), count), "listen");
    checked(getsockname(listener.get(), generic, &length), "listen");
    setenv(supervisorVariable, address.sun_path + 1, /*overwrite=*/1);
  }

  void startThroughMpirun(std::vector<std::string> command) {
    keepMpirunOnThisMachine();
    // The ranks listen on nothing, and get the variable as it was.
    const char *own = std::getenv("LD_PRELOAD");
    std::string preload = fmt::format("LD_PRELOAD={}", own ? own : "");
    command.insert(command.begin(), {"", "--allow-run-as-root", "--oversubscribe", "--bind-to",
                                     "none", "-x", preload, "-n", std::to_string(count)});
    loopbackLibrary = MemoryFile(loopbackBytes);
    preload += fmt::format(":/proc/{}/fd/{}", fs::read_symlink("/proc/self").string(),
                           loopbackLibrary.get());
    std::string reason;
    for (const char *name : {"mpirun.openmpi", "mpirun"})
      try {
        command.front() = name;
        // A scheduler sends these to every process, and mpirun would kill the ranks as they save.
        return start(command, setOf({SIGINT, SIGTERM}), preload);
      } catch (const NotStarted &error) {
        reason = error.reason;
      }
    throw InputError("the artifact has {} ranks, which need mpirun to start them: {}; install Open "
                     "MPI 4 or 5 (openmpi-bin on Debian), or add its folder to PATH",
                     count, reason);
  }

  void startDirectly(const std::vector<std::string> &command) {
    for (const char *name : {"NCCL_SOCKET_IFNAME", "MCCL_SOCKET_IFNAME"})
      setenv(name, "lo", /*overwrite=*/0);
    setenv(rankCountVariable, std::to_string(count).c_str(), /*overwrite=*/1);
    for (int rank = 0; rank < count; ++rank) {
      setenv(rankVariable, std::to_string(rank).c_str(), /*overwrite=*/1);
      try {
        start(command, setOf({}));
      } catch (const NotStarted &error) {
        throw RunError("cannot start rank {}: {}", rank, error.reason);
      }
    }
  }

  Ending await() {
    while (children > 0 || !ranks.empty()) {
      std::vector<pollfd> watched = {
          {signals.get(), POLLIN}, {listener.get(), POLLIN}, {clock.get(), POLLIN}};
      for (const Rank &rank : ranks)
        watched.push_back({rank.link.get(), POLLIN});
      if (poll(watched.data(), watched.size(), -1) < 0)
        continue;
      for (size_t index = 0; index < ranks.size(); ++index)
        if (watched[index + 3].revents != 0)
          hear(ranks[index]);
      std::erase_if(ranks, [](const Rank &rank) { return !rank.link; });
      if (watched[1].revents != 0 && listener)
        welcome();
      if (watched[0].revents != 0)
        takeSignal();
      if (watched[2].revents != 0)
        tick();
    }
    return outcome();
  }

private:
  struct Rank {
    Descriptor link;
    pid_t process;
    int number;
    bool ended = false;
    int silentTicks = 0;
  };

  /// Detached, so that the terminal's signals come only through this process.
  void start(const std::vector<std::string> &command, sigset_t blocked,
             const std::string &variable = {}) {
    started.push_back(
        spawn(command, startupOutput, {.detachedMask = blocked, .variable = variable}));
    ++children;
  }

  void welcome() {
    Descriptor link(checked(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC), "listen"));
    ucred peer = {};
    socklen_t length = sizeof peer;
    RankReport report = {};
    // Anyone can reach an abstract address.
    if (getsockopt(link.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0 ||
        peer.uid != geteuid() || recv(link.get(), &report, sizeof report, 0) <= 0)
      return;
    sendmsg(link.get(), Welcome({STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}).header(),
            MSG_NOSIGNAL);
    ranks.push_back({std::move(link), peer.pid, report.value});
    if (++attached == count)
      listener = Descriptor();
  }

  void hear(Rank &rank) {
    RankReport report = {};
    if (recv(rank.link.get(), &report, sizeof report, 0) > 0) {
      rank.silentTicks = 0;
      if (report.kind == RankReport::Lives)
        return;
      rank.ended = true;
      ++reports;
      if (lostRank == rank.number)
        lostRank.reset();
      if (report.kind == RankReport::Ended) {
        highestStatus = std::max(highestStatus, report.value);
      } else if (!killing) {
        abortStatus = report.value;
        noteDyingRank();
        killRanks();
      }
      return;
    }
    rank.link = Descriptor();
    if (rank.ended || killing)
      return;
    lostRank = rank.number;
    // Lets its parent see this death first, as it tells only of one.
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    reap();
    killRanks();
  }

  /// A process takes a while to give its GPU back, in which its peers already fail for want of it.
  /// By then it has let go of its program.
  void noteDyingRank() {
    auto hasProgram = [](pid_t process) {
      std::error_code ignored;
      return fs::equivalent(fmt::format("/proc/{}/exe", process), "/proc/self/exe", ignored);
    };
    for (const Rank &rank : ranks)
      if (!rank.ended && hasProgram(getpid()) && !hasProgram(rank.process))
        lostRank = rank.number, lostProcess = rank.process;
  }

  /// Ticks that were missed count as one, which leaves out the time of a suspension.
  void tick() {
    uint64_t missed = 0;
    if (read(clock.get(), &missed, sizeof missed) <= 0)
      return;
    // mpirun can deadlock as it winds up after a rank's death.
    if (ranks.empty() && !listener && ++lingeringTicks == mostLingeringTicks)
      for (pid_t child : started)
        if (child != 0)
          kill(child, SIGKILL);
    if (!timeoutSeconds)
      return;
    // The ranks' own verdict, which says more, comes first.
    double patience = 1.25 * *timeoutSeconds + 3;
    for (Rank &rank : ranks)
      if (++rank.silentTicks > patience && !killing) {
        frozenRank = rank.number;
        killRanks();
      }
  }

  void takeSignal() {
    signalfd_siginfo info = {};
    if (read(signals.get(), &info, sizeof info) <= 0)
      return;
    auto number = static_cast<int>(info.ssi_signo);
    if (number == SIGCHLD) {
      reap();
    } else if (number == SIGTSTP) {
      signalRanks(SIGSTOP);
      raise(SIGSTOP);
      signalRanks(SIGCONT);
    } else {
      passedSignal = number;
      attached == count ? signalRanks(number) : killRanks();
    }
  }

  void reap() {
    for (pid_t &child : started) {
      int status = 0;
      if (child == 0 || waitpid(child, &status, WNOHANG) <= 0)
        continue;
      if (status != 0 && (!failure || child == lostProcess) && lingeringTicks < mostLingeringTicks)
        failure = status;
      child = 0;
      --children;
    }
    if (failure || children == 0)
      killRanks();
  }

  void signalRanks(int number) const {
    for (const Rank &rank : ranks)
      if (rank.link)
        kill(rank.process, number);
  }

  /// One that has yet to attach ends when it finds that nobody listens.
  void killRanks() {
    killing = true;
    listener = Descriptor();
    signalRanks(SIGKILL);
  }

  Ending outcome() const {
    if (abortStatus && !lostRank)
      return {*abortStatus, abortStatus == EXIT_FAILURE && passedSignal == 0};
    if (reports == count)
      return {highestStatus};
    if (frozenRank)
      return {EXIT_FAILURE, passedSignal == 0,
              fmt::format("rank {} gave no sign of life for the timeout of {:g} s, and may be "
                          "frozen. The same command resumes from the last checkpoint",
                          *frozenRank, timeoutSeconds.value_or(0))};
    if (passedSignal != 0) {
      sigset_t passed = setOf({passedSignal});
      signal(passedSignal, SIG_DFL); // a shell starts background jobs with SIGINT ignored
      raise(passedSignal);
      sigprocmask(SIG_UNBLOCK, &passed, nullptr);
    }
    auto accident = [](std::string message) {
      return Ending{EXIT_FAILURE, true, std::move(message)};
    };
    if (!lostRank || attached < count)
      return accident(
          fmt::format("the {} ranks did not run to their end\n{}", count, startupOutput.content()));
    if (!failure)
      return accident(fmt::format("rank {} ended early", *lostRank));
    // As a shell does, mpirun tells of a signal by adding 128 to its number.
    int status = *failure;
    int number = WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status) - 128;
    if (number <= 0)
      return accident(
          fmt::format("rank {} ended early, with status {}", *lostRank, WEXITSTATUS(status)));
    return accident(fmt::format("rank {} was ended by signal {} ({}){}", *lostRank, number,
                                strsignal(number),
                                number == SIGKILL ? ", which may mean that memory ran out" : ""));
  }

  static constexpr int mostLingeringTicks = 10;

  int count;
  std::optional<double> timeoutSeconds;
  Descriptor signals, listener, clock, loopbackLibrary;
  /// What mpirun writes, and the ranks until they attach.
  MemoryFile startupOutput;
  /// This process's children; 0 for one that has ended.
  std::vector<pid_t> started;
  std::vector<Rank> ranks;
  int children = 0, attached = 0, reports = 0, highestStatus = 0, passedSignal = 0;
  /// Since the last rank ended.
  int lingeringTicks = 0;
  bool killing = false;
  std::optional<int> abortStatus, lostRank, frozenRank;
  pid_t lostProcess = 0;
  /// The wait status of the lost rank, or else of the first child that failed.
  std::optional<int> failure;
};

} // namespace

Ending superviseRanks(int count, StartedBy starter, const std::vector<std::string> &arguments,
                      std::optional<double> timeoutSeconds) {
  std::vector<std::string> command = arguments;
  command.insert(command.begin(), thisProgram());
  Supervisor supervisor(count, timeoutSeconds);
  if (starter == StartedBy::Mpirun)
    supervisor.startThroughMpirun(command);
  else
    supervisor.startDirectly(command);
  return supervisor.await();
}

} // namespace lfc::runtime
