#include "runtime/device/gpu/TrialProcess.h"

#include "runtime/artifact/ArtifactFile.h"
#include "runtime/artifact/Mesh.h"
#include "runtime/support/Pulse.h"
#include "runtime/support/Subprocess.h"

#include <dlfcn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <charconv>
#include <set>
#include <thread>

namespace lfc::runtime::gpu {
namespace {

/// To start the driver, or to make up a trial's data.
constexpr double patienceBetweenTrials = 300;

/// The one that was installed with this program, or with the C library.
std::optional<std::string> findTrialProgram() {
  Dl_info own = {};
  dladdr(reinterpret_cast<void *>(&findTrialProgram), &own);
  std::filesystem::path file = own.dli_fname ? own.dli_fname : "";
  if (!file.filename().string().starts_with("liblfc"))
    return findProgram(thisProgram().parent_path() / "lfc-run");
  // A wheel has the library in lib/python3.N/site-packages/lfc/lib.
  std::optional<std::string> beside = findProgram(file.parent_path() / "../bin/lfc-run");
  return beside ? beside : findProgram(file.parent_path() / "../../../../../bin/lfc-run");
}

std::string bytesOf(const schema::Artifact &artifact) {
  flatbuffers::FlatBufferBuilder builder;
  std::unique_ptr<schema::ArtifactT> copy(artifact.UnPack());
  FinishArtifactBuffer(builder, schema::Artifact::Pack(builder, copy.get()));
  return sealArtifact(
      {reinterpret_cast<const char *>(builder.GetBufferPointer()), builder.GetSize()});
}

/// Follows one child to its end, and ends it if a verdict is overdue.
void follow(pid_t child, const MemoryFile &output,
            const std::function<void(const Verdict &)> &take) {
  std::optional<Verdict> pending;
  // Counted by the naps, so that the time for which a job is suspended makes no hang.
  constexpr std::chrono::duration<double> nap(0.01);
  double silence = 0;
  bool isOverdue = false, hasEnded = false;
  int status = 0;
  for (size_t read = 0; !hasEnded;) {
    std::this_thread::sleep_for(nap);
    silence += nap.count();
    hasEnded = TEMP_FAILURE_RETRY(waitpid(child, &status, isOverdue ? 0 : WNOHANG)) != 0;
    std::string text = output.content();
    for (size_t end = 0; (end = text.find('\n', read)) != std::string::npos; read = end + 1)
      if (auto verdict = Verdict::fromJson(std::string_view(text).substr(read, end - read))) {
        silence = 0;
        pending = verdict->patience > 0 ? verdict : std::nullopt;
        if (!pending)
          take(*verdict);
      }
    if (!hasEnded && silence > (pending ? pending->patience : patienceBetweenTrials))
      isOverdue = kill(child, SIGKILL) == 0;
    pulse::advance();
  }
  if (!pending)
    return;
  std::string cause = isOverdue ? fmt::format(": it hung for {:.0f} s", pending->patience)
                      : WIFSIGNALED(status)
                          ? fmt::format(": signal {} ended it", WTERMSIG(status))
                          : fmt::format(": it left with status {}", WEXITSTATUS(status));
  for (Verdict::Choice &choice : pending->choices)
    if (choice.fault.ends_with(unfinishedFault))
      choice.fault += cause;
  // A user, a scheduler or a shortage of memory sends these, and no kernel.
  for (int signal : {SIGINT, SIGTERM, SIGHUP, SIGKILL, SIGUSR1})
    pending->isConclusive &= isOverdue || !WIFSIGNALED(status) || WTERMSIG(status) != signal;
  pending->patience = 0;
  take(*pending);
}

} // namespace

void serveTrials(const schema::Artifact &artifact, const std::vector<std::string> &arguments) {
  std::vector<uint32_t> numbers;
  for (const std::string &word : arguments)
    if (std::from_chars(word.data(), word.data() + word.size(), numbers.emplace_back()).ec !=
        std::errc())
      throw InputError("{} takes numbers, not `{}`", trialFlag, word);
  if (numbers.empty() || std::cmp_greater_equal(numbers.front(), rankCount(artifact)))
    throw InputError("{} needs one of the artifact's ranks, and then kinds", trialFlag);
  prctl(PR_SET_PDEATHSIG, SIGKILL); // or a hung kernel would keep the GPU
  runTrials(artifact, MeshPoint(artifact, static_cast<int>(numbers.front())).program(),
            GpuInfo::ofThisRank(Binding(*artifact.target())), {numbers.begin() + 1, numbers.end()},
            [](const Verdict &verdict) {
              fmt::print("\n{}", verdict.toJson()); // a library may have left a line open
              std::fflush(stdout);
            });
}

std::vector<uint32_t> runTrialsApart(const schema::Artifact &artifact, int rank,
                                     std::vector<uint32_t> kinds,
                                     const std::function<void(const Verdict &)> &take) {
  std::optional<std::string> program = findTrialProgram();
  if (!program || kinds.empty())
    return kinds;
  std::string bytes = bytesOf(artifact);
  std::set<uint32_t> retried;
  for (bool wasHeard = true; !kinds.empty() && std::exchange(wasHeard, false);) {
    std::vector<std::string> command = {*program, trialFlag, std::to_string(rank)};
    for (uint32_t kind : kinds)
      command.push_back(std::to_string(kind));
    MemoryFile output;
    follow(spawn(command, output, {.input = bytes}), output, [&](const Verdict &verdict) {
      wasHeard = true;
      if (!verdict.isConclusive && retried.insert(verdict.kind).second)
        return;
      std::erase(kinds, verdict.kind);
      take(verdict);
    });
  }
  return kinds;
}

} // namespace lfc::runtime::gpu
