#include "runtime/launch/Launch.h"

#include "runtime/artifact/Mesh.h"
#include "runtime/device/backends/Backends.h"
#include "runtime/device/gpu/GpuDevice.h"
#include "runtime/launch/FolderNote.h"
#include "runtime/launch/Supervisor.h"
#include "runtime/launch/Watchdog.h"
#include "runtime/ranks/Agreement.h"
#include "runtime/ranks/Faults.h"
#include "runtime/ranks/Mpi.h"
#include "runtime/ranks/SupervisorLink.h"
#include "runtime/support/Error.h"

#include <algorithm>
#include <cstdlib>

namespace lfc::runtime {
namespace {

using Report = std::function<int(const std::exception_ptr &)>;
using Kind = Launcher::Kind;

void checkRankCount(const RunRequest &request, const Launcher &launcher) {
  int needed = rankCount(*request.artifact);
  if (needed != launcher.size)
    throw Shared<InputError>(
        "the artifact is compiled for {} rank{}, but {} started {}; change its {}, or compile with "
        "a `parallel` layout of {}",
        needed, needed == 1 ? "" : "s", launcher.name, launcher.size, launcher.countOptions,
        launcher.size);
}

void noteIdleRestarts(const RunRequest &request, const Launcher &launcher) {
  if (request.restarts > 0 && !std::getenv(supervisorVariable))
    fmt::print(stderr,
               "note: restarts has no effect under {}, which must start the job again itself\n",
               launcher.name);
}

void checkSameArtifact(Job &job, const RunRequest &request) {
  std::vector<uint64_t> sums = gatherValues(job, request.artifactChecksum);
  auto other = std::ranges::find_if(sums, [&](uint64_t sum) { return sum != sums.front(); });
  if (other != sums.end())
    throw Shared<InputError>(
        "ranks 0 and {} hold different artifacts, with checksums {:016x} and {:016x}; compile "
        "once, with `lfc compile` or `lfc train --stage`, and give every rank that file",
        other - sums.begin(), sums.front(), *other);
}

void checkSameSettings(Job &job, const RunRequest &request) {
  std::string own;
  for (const std::string &setting : request.settings)
    own.append(setting).push_back('\0');
  std::string first = broadcast(job, own);
  together(job, [&] {
    if (own == first)
      return;
    size_t start = std::ranges::mismatch(own, first).in1 - own.begin();
    while (start > 0 && own[start - 1] != '\0')
      --start;
    throw InputError("it has `{}` where rank 0 has `{}`; give all ranks the same settings",
                     own.c_str() + start, first.c_str() + start);
  });
}

void checkSameFolder(Job &job, const std::filesystem::path &output, const std::string &token) {
  std::optional<FolderNote> note;
  together(job, [&] {
    if (job.rank() == 0)
      note.emplace(output, token, token);
  });
  together(job, [&] {
    if (FolderNote::read(output, token) != token)
      throw InputError("output: its {} is not the folder that rank 0 sees; name an output on a "
                       "file system that all hosts share",
                       output.string());
  });
}

[[noreturn]] void endJob() {
  abortIfSupervised(EXIT_FAILURE);
  std::_Exit(EXIT_FAILURE);
}

/// Ends a job that hangs, from any thread. An empty message is one that another rank gives.
[[noreturn]] void giveUp(const Report &report, const std::string &message) {
  // The log may be the very thing that hangs.
  std::thread([] {
    std::this_thread::sleep_for(std::chrono::seconds(5));
    endJob();
  }).detach();
  if (!message.empty())
    report(std::make_exception_ptr(RunError("{}", message)));
  endJob();
}

std::unique_ptr<Watchdog> watch(const Job &job, const RunRequest &request, const std::string &token,
                                const Report &report) {
  if (!request.timeoutSeconds)
    return nullptr;
  return std::make_unique<Watchdog>(*request.timeoutSeconds, request.output, token, job.rank(),
                                    job.size(), std::bind_front(giveUp, std::cref(report)));
}

/// This process as one of several.
class Rank {
public:
  Rank(const Launcher &launcher, const RankProgram &program, const Report &report)
      : launcher(launcher), program(program), report(report) {}

  int run() {
    attachIfSupervised(launcher.rank);
    int status = 0;
    try {
      join();
      Ticker linkWatch(std::chrono::milliseconds(250), [this] { checkLinks(); });
      checkSameArtifact(*job, request);
      checkRankCount(request, launcher);
      checkSameSettings(*job, request);
      std::string token = broadcast(*job, uniqueToken());
      checkSameFolder(*job, request.output, token);
      watchdog = watch(*job, request, token, report);
      meeting.reset();
      if (job->rank() == 0)
        noteIdleRestarts(request, launcher);
      status = program.run(*job);
    } catch (const std::exception &error) {
      status = fail(error);
    }
    std::fflush(nullptr);
    // A launcher kills the others when one ends with a status, and rank 0 may have more to say.
    if (job)
      gatherValues(*job, status);
    releaseKept();
    job.reset();
    watchdog.reset();
    return reportIfSupervised(status) ? EXIT_SUCCESS : status;
  }

private:
  void checkLinks() const {
    if (std::string fault = findLinkFault(); !fault.empty())
      giveUp(report, fmt::format("rank {}: {}. The same command resumes from the last checkpoint",
                                 launcher.rank, fault));
  }

  /// No watchdog can run until the ranks have met, which they get a minute for at least.
  void limitMeeting() {
    if (!request.timeoutSeconds)
      return;
    constexpr int ticks = 8;
    double seconds = std::max(*request.timeoutSeconds, 60.0);
    meeting.emplace(std::chrono::duration<double>(seconds / ticks),
                    [this, seconds, count = 0]() mutable {
                      if (++count == ticks)
                        giveUp(report, fmt::format("rank {} has waited {:g} s for the others to "
                                                   "start; see {}'s log for the one that did not, "
                                                   "or raise timeout",
                                                   launcher.rank, seconds, launcher.name));
                    });
  }

  void join() {
    if (launcher.kind == Kind::OpenMpi) {
      HeldFailure failure;
      failure.attempt([&] { request = program.read(); });
      joinThroughMpi();
      failure.share(*job);
      return;
    }
    if (launcher.kind == Kind::OtherMpi)
      throw Shared<InputError>("the mpiexec that started these ranks is not Open MPI's; use Open "
                               "MPI's mpirun, or srun");
    request = program.read();
    checkRankCount(request, launcher);
    auto share = [&](const std::string &id) {
      // This wait has its own limit, LFC_JOIN_SECONDS, and can name the rank that is missing.
      std::string shared = shareThroughFolder(launcher, request.output, id);
      limitMeeting();
      return shared;
    };
    if (!isForHost(*request.artifact))
      job = gpu::openGpuJob(*request.artifact, launcher.rank, launcher.size, share);
    else if (launcher.kind != Kind::Srun)
      throw Shared<InputError>("ranks on CPUs talk through Open MPI, which {} does not set up; "
                               "use mpirun or srun, or no launcher on one machine",
                               launcher.name);
    else if (!std::getenv("PMIX_RANK") && !std::getenv("PMI_RANK"))
      throw Shared<InputError>("ranks on CPUs talk through Open MPI, which this srun did not set "
                               "up; add --mpi=pmix, or use mpirun");
    else
      joinThroughMpi();
  }

  void joinThroughMpi() {
    limitMeeting();
    job = openMpiJob();
    if (job->size() == launcher.size)
      return;
    int found = job->size();
    job.reset();
    throw Shared<InputError>("{} started {} ranks, but libmpi.so.40 sees {}; use the mpirun of the "
                             "same Open MPI, or srun --mpi=pmix",
                             launcher.name, launcher.size, found);
  }

  /// Returns only for an error that all ranks have, or before they can talk.
  int fail(const std::exception &error) {
    constexpr int badInput = 2;
    bool isInput = dynamic_cast<const InputError *>(&error) != nullptr;
    bool isShared = dynamic_cast<const SharedError *>(&error) != nullptr;
    // Rank 0 most likely has the same error. Once it has spoken, the launcher ends the rest.
    if (!job && launcher.rank != 0)
      std::this_thread::sleep_for(std::chrono::seconds(isShared ? 1 : 5));

    int status = isInput ? badInput : EXIT_FAILURE;
    if (launcher.rank == 0 && (isShared || !job)) {
      status = report(std::current_exception());
    } else if (!isShared) {
      bool noMemory = dynamic_cast<const std::bad_alloc *>(&error) != nullptr;
      std::string text =
          fmt::format("rank {}: {}", launcher.rank, noMemory ? "out of memory" : error.what());
      status = report(isInput ? std::make_exception_ptr(InputError("{}", text))
                              : std::make_exception_ptr(RunError("{}", text)));
    }
    if (!job)
      abortIfSupervised(status);
    else if (!isShared)
      job->abort(status);
    return status;
  }

  const Launcher &launcher;
  const RankProgram &program;
  const Report &report;
  RunRequest request;
  std::unique_ptr<Job> job;
  std::unique_ptr<Watchdog> watchdog;
  std::optional<Ticker> meeting;
};

int runAlone(const RankProgram &program, const RunRequest &request, const Report &report) {
  std::unique_ptr<Watchdog> watchdog = watch(soleJob(), request, "alone", report);
  return program.run(soleJob());
}

/// As among several, an error that would only come again is an orderly end.
int runSupervised(const RankProgram &program, const Report &report) {
  attachIfSupervised(0);
  int status = 0;
  try {
    status = runAlone(program, program.read(), report);
  } catch (const std::exception &error) {
    status = report(std::current_exception());
    if (!dynamic_cast<const SharedError *>(&error))
      abortIfSupervised(status);
  }
  std::fflush(nullptr);
  return reportIfSupervised(status) ? EXIT_SUCCESS : status;
}

} // namespace

int runAsRank(const RankProgram &program, const Report &report) {
  std::optional<Launcher> launcher = detectLauncher();
  if (launcher && launcher->size > 1)
    return Rank(*launcher, program, report).run();

  if (launcher && launcher->kind == Kind::Supervisor)
    return runSupervised(program, report);

  RunRequest request = program.read();
  if (launcher)
    checkRankCount(request, *launcher);
  int count = rankCount(*request.artifact);
  if (count == 1 && request.restarts == 0)
    return runAlone(program, request, report);
  StartedBy starter =
      count == 1 || !isForHost(*request.artifact) ? StartedBy::Supervisor : StartedBy::Mpirun;
  if (count > 1)
    checkRoomForAllRanks(*request.artifact);
  if (starter == StartedBy::Mpirun)
    Mpi::get();
  for (int64_t restart = 1;; ++restart) {
    Ending ending = superviseRanks(count, starter, program.arguments, request.timeoutSeconds);
    if (!ending.message.empty())
      report(std::make_exception_ptr(RunError("{}", ending.message)));
    if (!ending.isAccident || restart > request.restarts)
      return ending.status;
    fmt::print(stderr, "restart {} of {}\n", restart, request.restarts);
  }
}

} // namespace lfc::runtime
