#include "runtime/launch/Watchdog.h"

#include "runtime/checkpoint/RunFolder.h"
#include "runtime/support/Pulse.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <bit>
#include <cerrno>

namespace lfc::runtime {
namespace {

constexpr int beatsInTimeout = 8;

/// Such as `rank 3` or `ranks 8, 9, 10, 11 and 4 more`.
std::string nameRanks(std::vector<int> ranks) {
  constexpr size_t most = 8;
  size_t count = ranks.size();
  ranks.resize(std::min(count, most));
  return fmt::format("rank{} {}{}", count > 1 ? "s" : "", fmt::join(ranks, ", "),
                     count > most ? fmt::format(" and {} more", count - most) : "");
}

} // namespace

Watchdog::Watchdog(double timeoutSeconds, const fs::path &output, const std::string &token,
                   int rank, int size, std::function<void(const std::string &)> fail)
    : timeoutSeconds(timeoutSeconds), folder(output / (std::string(heartbeatsPrefix) + token)),
      ownFile(folder / std::to_string(rank)), verdictFile(folder / "verdict"), rank(rank),
      size(size), fail(std::move(fail)) {
  std::chrono::duration<double> pause(timeoutSeconds / beatsInTimeout);
  guard.emplace(pause, [this] { guardPatrol(); });
  patroller.emplace(pause, [this] { patrol(); });
}

Watchdog::~Watchdog() {
  patroller.reset();
  unlink(ownFile.c_str());
  rmdir(folder.c_str());
}

// Files are used directly here, as InputFile and OutputFile count as progress.
void Watchdog::beat(const Heartbeat &own) const {
  if (std::error_code ignored; access(folder.c_str(), F_OK) != 0)
    fs::create_directories(folder, ignored);
  Descriptor file(open(ownFile.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  std::ignore = write(file.get(), &own, sizeof own);
}

/// A few ranks, on many hosts, watch all. The others watch only those, to spare the file system.
bool Watchdog::isJudge(int number) const {
  return number == 0 || number == size - 1 || std::has_single_bit(static_cast<unsigned>(number));
}

Watchdog::Heartbeats Watchdog::readOthers() const {
  // Opening the folder makes an NFS client forget that it found no such file before.
  Descriptor refresh(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  Heartbeats found;
  for (int other = 0; other < size; ++other)
    if (other != rank && (isJudge(rank) || isJudge(other))) {
      Descriptor file(open((folder / std::to_string(other)).c_str(), O_RDONLY | O_CLOEXEC));
      std::ignore = read(file.get(), &found[other], sizeof(Heartbeat));
    }
  return found;
}

std::string Watchdog::judge(const Heartbeats &now) const {
  std::vector<int> silent, stuck;
  bool moves = false;
  std::pair<uint64_t, int> last{pulse::step, rank};
  if (pulse::waiters == 0)
    stuck.push_back(rank);
  for (const auto &[other, beat] : now) {
    if (beat.count == earlier.at(other).count)
      silent.push_back(other);
    else if (!beat.isWaiting)
      stuck.push_back(other);
    moves |= beat.progress != earlier.at(other).progress;
    last = std::min(last, {beat.step, other});
  }
  if (!isJudge(rank) && silent.size() < now.size())
    return "";
  if (!silent.empty())
    return nameRanks(silent) + " gave no sign of life, and may be dead or frozen";
  if (moves)
    return "";
  std::ranges::sort(stuck);
  if (!stuck.empty())
    return nameRanks(stuck) + " got stuck while waiting for no other rank, perhaps on a file";
  return fmt::format("every rank waits for its device or for the others, and rank {} is the "
                     "furthest behind",
                     last.second);
}

void Watchdog::convict(const std::string &verdict) const {
  Descriptor first(
      size > 1 ? open(verdictFile.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666) : -1);
  if (size > 1 && !first && errno == EEXIST)
    return; // the next patrol finds it
  fail(fmt::format("nothing moved for the timeout of {:g} s, {}: {}. The same command resumes from "
                   "the last checkpoint; if the job was only slow, raise timeout",
                   timeoutSeconds,
                   pulse::step > 0 ? fmt::format("in step {}", pulse::step.load()) : "at the start",
                   verdict));
}

void Watchdog::patrol() {
  uint64_t progress = pulse::progress;
  idlePatrols = std::exchange(lastProgress, progress) == progress ? idlePatrols + 1 : 0;
  ++patrols;
  if (size > 1) {
    beat({patrols, progress, pulse::step, pulse::waiters > 0});
    if (access(verdictFile.c_str(), F_OK) == 0) {
      std::this_thread::sleep_for(std::chrono::seconds(1)); // for its writer to speak
      fail("");
    }
  }
  if (idlePatrols == beatsInTimeout / 2 - 1)
    earlier = readOthers();
  if (idlePatrols == beatsInTimeout - 1) {
    if (std::string verdict = judge(readOthers()); !verdict.empty())
      convict(verdict);
    idlePatrols = 0;
  }
}

/// A file system that hangs takes the patrol with it.
void Watchdog::guardPatrol() {
  uint64_t signs = patrols + pulse::progress;
  idleGuards = std::exchange(lastSigns, signs) == signs ? idleGuards + 1 : 0;
  if (idleGuards >= beatsInTimeout)
    fail(fmt::format("rank {} has had no answer from {} for the timeout of {:g} s", rank,
                     folder.parent_path().string(), timeoutSeconds));
}

} // namespace lfc::runtime
