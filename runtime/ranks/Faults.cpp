#include "runtime/ranks/Faults.h"

#include <mutex>
#include <utility>
#include <vector>

namespace lfc::runtime {
namespace {

struct Lists {
  std::mutex mutex;
  std::vector<const LinkProbe *> probes;
  std::vector<std::shared_ptr<void>> kept;
};

/// Never destroyed, so that an exit releases nothing.
Lists &lists() {
  static auto *all = new Lists;
  return *all;
}

} // namespace

LinkProbe::LinkProbe(std::function<std::string()> ask) : ask(std::move(ask)) {
  std::scoped_lock lock(lists().mutex);
  lists().probes.push_back(this);
}

LinkProbe::~LinkProbe() {
  std::scoped_lock lock(lists().mutex);
  std::erase(lists().probes, this);
}

std::string findLinkFault() {
  std::scoped_lock lock(lists().mutex);
  for (const LinkProbe *probe : lists().probes)
    if (std::string fault = probe->ask(); !fault.empty())
      return fault;
  return "";
}

void keepUntilReported(std::shared_ptr<void> remains) {
  std::scoped_lock lock(lists().mutex);
  lists().kept.push_back(std::move(remains));
}

void releaseKept() {
  std::unique_lock lock(lists().mutex);
  std::vector<std::shared_ptr<void>> kept = std::exchange(lists().kept, {});
  lock.unlock(); // they hold probes
  for (std::shared_ptr<void> &remains : kept)
    remains.reset();
}

} // namespace lfc::runtime
