#include "runtime/checkpoint/RunLock.h"

#include "runtime/support/Error.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <fstream>
#include <random>

namespace lfc::runtime {
namespace {

using namespace std::chrono_literals;
constexpr auto beatPause = 1s, lease = 15s;

} // namespace

RunLock::RunLock(const std::filesystem::path &folder, Log &log)
    : folderName(folder), path(folder / ".lock"), file(open(path.c_str(), O_RDWR | O_CLOEXEC)) {
  std::random_device random;
  fmt::format_to(own.run.data(), " {:08x}{:07x}", random(), random() >> 4);
  if (!std::ifstream("/proc/sys/kernel/random/boot_id")
           .read(own.kernel.data(), std::ssize(own.kernel)))
    std::ranges::copy(own.run, own.kernel.begin());
  if (struct stat status{}; file && fstat(file.get(), &status) == 0 && status.st_size != 0 &&
                            status.st_size != sizeof(Note))
    throw InputError("output: {} is not lfc's, and the run would overwrite it; move it away, or "
                     "name another output",
                     path.string());
  if (file)
    awaitVacancy(log);
  // With no note beside it, a lock that this host left by dying could not be told from a live one.
  unlock();
}

RunLock::~RunLock() {
  if (!ticker)
    return;
  ticker.reset();
  if (read().run == own.run)
    std::ignore = truncate(path.c_str(), 0);
  unlock(); // closing would leave it to any child that was forked
}

// Only opening a file makes a network file system look at it anew.
RunLock::Note RunLock::read() const {
  Note note;
  Descriptor fresh(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  return ::read(fresh.get(), &note, sizeof note) == sizeof note ? note : Note();
}

bool RunLock::tryLock() {
  isLocked = isLocked || flock(file.get(), LOCK_EX | LOCK_NB) == 0;
  return isLocked || errno != EWOULDBLOCK;
}

void RunLock::unlock() {
  if (std::exchange(isLocked, false))
    flock(file.get(), LOCK_UN);
}

void RunLock::awaitVacancy(Log &log) {
  constexpr auto pause = 100ms;
  found = read();
  for (auto waited = 0ms;; waited += pause) {
    bool isFree = tryLock();
    Note now = read();
    bool isBlank = now == Note(), isLocal = now.kernel == own.kernel;
    if (!isBlank && now != found)
      refuse();
    found = now;
    if (isFree && (isBlank || (isLocal && isLocked)))
      return;
    // A process that was killed holds its lock until its memory is freed.
    if (waited >= (isBlank ? beatPause : lease)) {
      if (!isFree && (isBlank || isLocal))
        refuse();
      isOrphaned = !isFree;
      return;
    }
    if (waited == 2 * beatPause)
      log.note("waiting up to {} s, to be sure that the last run in {} has ended", lease.count(),
               path.parent_path().string());
    std::this_thread::sleep_for(pause);
  }
}

void RunLock::claim(WhenLost whenLost) {
  if (read() != found)
    refuse();
  if (isOrphaned && !tryLock()) { // a dead host's lock goes with its file
    unlink(path.c_str());
    file = Descriptor();
  }
  if (!file)
    file = Descriptor(open(path.c_str(), O_RDWR | O_CLOEXEC | O_CREAT, 0666));
  if (file && !tryLock())
    refuse();
  if (!file || !write()) {
    const char *reason = std::strerror(errno);
    throw InputError("output: cannot write to {}: {}; name another output",
                     path.parent_path().string(), reason);
  }
  home = Descriptor(open(folderName.c_str(), O_PATH | O_CLOEXEC));
  ticker.emplace(beatPause, [this, whenLost] { renew(whenLost); });
}

// And only closing it sends what was written. SMB lets no descriptor but the lock's own write.
bool RunLock::write() {
  fmt::format_to_n(own.beat.data(), own.beat.size(), " {:010}\n", ++beats);
  Descriptor fresh(open(path.c_str(), O_WRONLY | O_CLOEXEC));
  return ::write(fresh.get(), &own, sizeof own) == sizeof own ||
         pwrite(file.get(), &own, sizeof own, 0) == sizeof own;
}

// Any other failure to look may be a network's, and pass.
bool RunLock::isDisplaced() const {
  struct stat claimed{}, present{};
  if (stat(folderName.c_str(), &present) != 0)
    return errno == ENOENT || errno == ENOTDIR;
  return fstat(home.get(), &claimed) == 0 &&
         (claimed.st_ino != present.st_ino || claimed.st_dev != present.st_dev);
}

bool RunLock::isLost() {
  // A run that took the folder and has ended since leaves the file empty.
  struct stat status{};
  if (Note now = read();
      isDisplaced() || (now == Note() ? stat(path.c_str(), &status) == 0 && status.st_size == 0
                                      : now.run != own.run))
    wasLost = true;
  return wasLost;
}

std::string RunLock::describeLoss() const {
  if (isDisplaced())
    return fmt::format("{} was moved or deleted under the run, which ends unsaved. If it was "
                       "moved, name its new place as output to resume",
                       folderName.string());
  return fmt::format("another run has taken over {}, so this one ends unsaved",
                     folderName.string());
}

void RunLock::checkHeld() {
  if (isLost())
    throw RunError("{}", describeLoss());
}

void RunLock::renew(WhenLost whenLost) {
  if (!isLost()) {
    write();
  } else if (whenLost == WhenLost::EndProcess) {
    std::fprintf(stderr, "lfc-run: error: %s\n", describeLoss().c_str());
    std::_Exit(EXIT_FAILURE);
  }
}

void RunLock::refuse() const {
  throw InputError("output: another run is using {}; wait for it to end, or name another output",
                   path.parent_path().string());
}

} // namespace lfc::runtime
