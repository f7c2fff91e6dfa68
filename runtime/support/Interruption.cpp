#include "runtime/support/Interruption.h"

#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <mutex>
#include <thread>
#include <vector>

namespace lfc {
namespace {

using namespace std::chrono_literals;

std::mutex leftoverMutex;
std::vector<Leftover> leftovers;
std::atomic<bool> hasLeftovers;
std::atomic<int> endingSignal;
sem_t signalArrived;

void endBy(int number) {
  std::signal(number, SIG_DFL);
  kill(getpid(), number);
}

// A handler may not allocate, so a thread does the work.
void onEndingSignal(int number) {
  endingSignal = number;
  if (hasLeftovers)
    sem_post(&signalArrived);
  else
    endBy(number);
}

/// The thread that started the child waits for it, which frees its id.
bool endsWithin(pid_t child, std::chrono::milliseconds patience) {
  for (; patience > 0ms && kill(child, 0) == 0; patience -= 10ms)
    std::this_thread::sleep_for(10ms);
  return patience > 0ms;
}

void endChild(pid_t child) {
  // A terminal's Ctrl-C has reached the child too.
  if (endingSignal == SIGINT && endsWithin(child, 1s))
    return;
  for (int number : {SIGTERM, SIGKILL})
    if (kill(child, number) != 0 || endsWithin(child, 5s))
      return;
}

void cleanUpAfterSignal() {
  while (sem_wait(&signalArrived) != 0) {
  }
  leftoverMutex.lock(); // for good
  for (const Leftover &leftover : leftovers)
    if (const auto *child = std::get_if<pid_t>(&leftover))
      endChild(*child);
  for (const Leftover &leftover : leftovers)
    if (const auto *path = std::get_if<fs::path>(&leftover)) {
      // The main thread may still be adding files.
      std::error_code ignored;
      for (int tries = 0; tries < 100 && fs::exists(*path, ignored); ++tries)
        fs::remove_all(*path, ignored);
    }
  endBy(endingSignal);
}

void stopIfSignalled() {
  while (endingSignal != 0)
    pause();
}

} // namespace

bool ignoresSignal(int number) {
  struct sigaction action{};
  return sigaction(number, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

void cleanUpOnSignals() {
  sem_init(&signalArrived, 0, 0);
  std::thread(cleanUpAfterSignal).detach();
  struct sigaction action{};
  action.sa_handler = onEndingSignal;
  action.sa_flags = SA_RESTART;
  for (int number : {SIGINT, SIGTERM, SIGHUP})
    if (!ignoresSignal(number))
      sigaction(number, &action, nullptr);
}

void listLeftover(const Leftover &leftover) {
  std::scoped_lock lock(leftoverMutex);
  leftovers.push_back(leftover);
  hasLeftovers = true;
}

pid_t listNewChild(const std::function<pid_t()> &start) {
  stopIfSignalled();
  std::scoped_lock lock(leftoverMutex);
  hasLeftovers = true; // which at worst hands a signal to the thread that cleans up
  return std::get<pid_t>(leftovers.emplace_back(start()));
}

void unlistLeftover(const Leftover &leftover) {
  {
    std::scoped_lock lock(leftoverMutex);
    std::erase(leftovers, leftover);
    hasLeftovers = !leftovers.empty();
  }
  stopIfSignalled();
}

OwnedPath::~OwnedPath() { // NOLINT(bugprone-exception-escape): no leftover is valueless
  std::error_code ignored;
  fs::remove_all(owned, ignored);
  unlistLeftover(owned);
}

void uninterrupted(const std::function<void()> &work) {
  stopIfSignalled();
  std::scoped_lock lock(leftoverMutex);
  work();
}

} // namespace lfc
