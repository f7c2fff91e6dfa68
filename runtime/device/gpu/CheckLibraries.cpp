#include "runtime/device/gpu/Libraries.h"

#include "runtime/device/gpu/check/DropoutMask.h"
#include "runtime/device/gpu/check/SmallCase.h"
#include "runtime/ranks/Launcher.h"
#include "runtime/support/Cache.h"
#include "runtime/support/Pulse.h"

#include <algorithm>
#include <deque>
#include <set>

namespace lfc::runtime::gpu {
namespace {

constexpr std::string_view verdictFolder = "checks";

struct Kind {
  SmallCase small;
  flatbuffers::DetachedBuffer packed;
  std::string library;
  /// In the cache.
  std::string name;
};

bool hasPassed(const std::string &name) try {
  std::error_code ignored;
  return std::filesystem::exists(cacheFolder(verdictFolder) / name, ignored);
} catch (const InputError &) {
  return false; // `notePassed` warns of it
}

void notePassed(const std::vector<const Kind *> &kinds) try {
  for (const Kind *kind : kinds)
    publishFile(cacheFolder(verdictFolder) / kind->name,
                fmt::format("{} passed {}\n", kind->library, kind->small.description));
} catch (const std::exception &error) {
  fmt::print(stderr, "warning: the next run will check the libraries again: {}\n", error.what());
}

std::deque<Kind> uncheckedKinds(const GpuInfo &info, const Libraries &libraries,
                                const std::vector<const schema::Task *> &tasks) {
  std::string setting = fmt::format(
      "{} {} {} {} {} {}", info.name, info.version, info.driver->library.stamp(), stampOfRuntime(),
      libraries.options.deterministic, libraries.options.besideCollectives);
  std::deque<Kind> kinds;
  std::set<std::string> seen;
  for (const schema::Task *task : tasks)
    for (const schema::Command *call : *task->commands()) {
      if (!isLibraryCall(*call))
        continue;
      SmallCase small(*call);
      flatbuffers::DetachedBuffer packed = packTable(small.task);
      CacheKey key;
      key.add(setting);
      key.add(libraries.stampFor(*call));
      key.add({reinterpret_cast<const char *>(packed.data()), packed.size()});
      if (std::string name = key.name(); seen.insert(name).second && !hasPassed(name))
        kinds.push_back({std::move(small), std::move(packed), libraries.nameFor(*call), name});
    }
  return kinds;
}

/// One small case on the GPU, with plans of its own.
class Trial {
public:
  Trial(Gpu &gpu, const Kind &kind, Libraries::Options options)
      : gpu(gpu), kind(kind), tuner(gpu), libraries(gpu, tuner, options) {}
  Trial(const Trial &) = delete;
  Trial &operator=(const Trial &) = delete;
  ~Trial() { gpu.driver.finishStream(gpu.stream()); }

  /// False if the library does not take the case.
  bool prepare() try {
    for (const schema::Command *call :
         *flatbuffers::GetRoot<schema::Task>(kind.packed.data())->commands())
      calls.push_back(libraries.prepare(*call));
    return true;
  } catch (const InputError &error) {
    fmt::print(stderr, "warning: {} is not checked on {}, as it refuses that small case: {}\n",
               kind.library, small.description, error.what());
    return false;
  }

  /// The tuner may pair any algorithm of one pass with any of the other. So all must draw the mask
  /// that the first forward pass does.
  void check() {
    const schema::AttentionT *attention = small.task.commands.front()->operation.AsAttention();
    bool drops = attention && attention->dropout != 0;
    Image expected = drops ? expectWithDropout(*attention) : computeOnHost(small.task, start);
    tuner.forEachChoice([&](size_t choice) {
      std::string difference;
      try {
        difference = small.differenceOf(run(start), expected);
      } catch (const RunError &) {
        // The tuner, too, passes over an algorithm that a library offers and then refuses.
        if (choice == 0)
          throw;
        gpu.finish();
      }
      if (!difference.empty())
        refuse(fmt::format("{}{}{}", choice > 0 ? fmt::format("by algorithm {}, ", choice + 1) : "",
                           drops ? "given the mask that its forward pass draws, " : "",
                           difference));
      pulse::advance();
    });
  }

private:
  Image expectWithDropout(const schema::AttentionT &attention) {
    DropoutMask mask(small.task, start, [&](const Image &image) { return run(image); });
    if (!mask.dropsItsShare())
      refuse(fmt::format("it drops {:.3f} of the probabilities and should drop {}",
                         mask.droppedShare(), attention.dropout));
    return mask.expected();
  }

  [[noreturn]] void refuse(std::string_view difference) const {
    throw InputError("{} differs from a plain computation on the {}. In {}: {}. Use another "
                     "version of it or of the driver, or compile with another precision; {}=0 runs "
                     "without this check",
                     kind.library, gpu.info.name, small.description, difference, checkVariable);
  }

  Image run(Image image) {
    gpu.fillArena(0xff); // a workspace may hold anything
    gpu.upload(0, image);
    for (const Enqueue &call : calls)
      call();
    gpu.download(0, image);
    return image;
  }

  Gpu &gpu;
  const Kind &kind;
  const SmallCase &small = kind.small;
  const Image start = small.draw();
  Tuner tuner;
  Libraries libraries;
  std::vector<Enqueue> calls;
};

} // namespace

void checkLibraries(const GpuInfo &info, const Libraries &libraries,
                    const std::vector<const schema::Task *> &tasks) {
  if (wholeVariable(checkVariable) == 0)
    return;
  std::deque<Kind> kinds = uncheckedKinds(info, libraries, tasks);
  if (kinds.empty())
    return;
  uint64_t arenaBytes = 0;
  for (const Kind &kind : kinds)
    arenaBytes = std::max(arenaBytes, kind.small.arenaBytes);
  Gpu gpu(info, arenaBytes);
  std::vector<const Kind *> passed;
  for (const Kind &kind : kinds)
    if (Trial trial(gpu, kind, libraries.options); trial.prepare()) {
      trial.check();
      passed.push_back(&kind);
    }
  notePassed(passed);
}

} // namespace lfc::runtime::gpu
