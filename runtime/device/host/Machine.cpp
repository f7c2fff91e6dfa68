#include "runtime/device/host/Machine.h"

#include "runtime/support/Error.h"

#include <fmt/format.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <fstream>
#include <map>
#include <thread>

namespace lfc::runtime::host {
namespace {

/// By LLVM's names.
using Features = std::map<std::string_view, bool>;

#if defined(__x86_64__)
constexpr std::string_view architecture = "x86_64";

Features detectFeatures() {
#define LFC_FEATURE(name) {name, __builtin_cpu_supports(name) != 0}
  return {LFC_FEATURE("sse"),        LFC_FEATURE("sse2"),      LFC_FEATURE("sse3"),
          LFC_FEATURE("ssse3"),      LFC_FEATURE("sse4.1"),    LFC_FEATURE("sse4.2"),
          LFC_FEATURE("popcnt"),     LFC_FEATURE("avx"),       LFC_FEATURE("avx2"),
          LFC_FEATURE("fma"),        LFC_FEATURE("f16c"),      LFC_FEATURE("bmi"),
          LFC_FEATURE("bmi2"),       LFC_FEATURE("lzcnt"),     LFC_FEATURE("movbe"),
          LFC_FEATURE("avx512f"),    LFC_FEATURE("avx512bw"),  LFC_FEATURE("avx512cd"),
          LFC_FEATURE("avx512dq"),   LFC_FEATURE("avx512vl"),  LFC_FEATURE("avx512vbmi"),
          LFC_FEATURE("avx512vnni"), LFC_FEATURE("avx512bf16")};
#undef LFC_FEATURE
}
#elif defined(__aarch64__)
constexpr std::string_view architecture = "aarch64";

Features detectFeatures() {
  unsigned long first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
  return {{"fp-armv8", (first & HWCAP_FP) != 0},     {"neon", (first & HWCAP_ASIMD) != 0},
          {"dotprod", (first & HWCAP_ASIMDDP) != 0}, {"sve", (first & HWCAP_SVE) != 0},
          {"sve2", (second & HWCAP2_SVE2) != 0},     {"bf16", (second & HWCAP2_BF16) != 0}};
}
#else
#error "lfc runs on x86_64 and aarch64"
#endif

/// The file's word at `position`, if that is a positive number. "max" and -1 stand for no limit.
std::optional<double> readLimit(const std::filesystem::path &path, int position = 0) {
  std::ifstream file(path);
  double value = 0;
  for (int word = 0; word <= position; ++word)
    file >> value;
  return file && value > 0 ? std::optional(value) : std::nullopt;
}

std::optional<double> divide(std::optional<double> quota, std::optional<double> period) {
  return quota && period ? std::optional(*quota / *period) : std::nullopt;
}

void tighten(std::optional<double> &limit, std::optional<double> other) {
  if (other && (!limit || *other < *limit))
    limit = other;
}

} // namespace

void checkProcessor(const schema::Target &target) {
  std::string_view name = target.name()->string_view();
  if (target.architecture()->string_view() != architecture)
    throw InputError("the artifact is for {}, on {}, but this machine is {}; compile it here with "
                     "target=cpu",
                     name, target.architecture()->string_view(), architecture);
  Features features = detectFeatures();
  std::vector<std::string_view> lacking;
  for (const flatbuffers::String *feature : *target.features())
    if (!features[feature->string_view()])
      lacking.push_back(feature->string_view());
  if (!lacking.empty())
    throw InputError("the artifact is for {}, and needs instructions that this processor lacks: "
                     "{}; compile it here with target=cpu",
                     name, fmt::join(lacking, ", "));
}

VectorRoutines withPairs(VectorRoutines routines, const PairRoutines &pairs, const char *name) {
  routines.pairs = &pairs;
  routines.name = name;
  return routines;
}

std::vector<const VectorRoutines *> supportedRoutines() {
  std::vector<const VectorRoutines *> routines;
#ifdef __x86_64__
  Features has = detectFeatures();
  if (has["avx512f"] && has["avx512bw"] && has["avx512cd"] && has["avx512dq"] && has["avx512vl"]) {
    routines.push_back(&avx512Routines);
    static const VectorRoutines paired = withPairs(avx512Routines, avx512Pairs, "AVX512-BF16");
    // AMD's cores start vdpbf16ps as often as an FMA, which doubles their rate. Intel's, from
    // Sapphire Rapids on, take four times as long over it, which halves theirs.
    if (has["avx512bf16"])
      routines.insert(__builtin_cpu_is("amd") ? routines.begin() : routines.end(), &paired);
  }
  if (has["avx2"] && has["fma"])
    routines.push_back(&avx2Routines);
#endif
  routines.push_back(&baselineRoutines);
  return routines;
}

GroupLimits readGroupLimits(const std::filesystem::path &root) {
  GroupLimits limits;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    for (auto group = std::filesystem::path(path).relative_path();; group = group.parent_path()) {
      std::filesystem::path folder = root / "sys/fs/cgroup" / controllers / group;
      tighten(limits.processors,
              divide(readLimit(folder / "cpu.max"), readLimit(folder / "cpu.max", 1)));
      tighten(limits.processors, divide(readLimit(folder / "cpu.cfs_quota_us"),
                                        readLimit(folder / "cpu.cfs_period_us")));
      tighten(limits.memoryBytes, readLimit(folder / "memory.max"));
      tighten(limits.memoryBytes, readLimit(folder / "memory.limit_in_bytes"));
      if (group.empty())
        break;
    }
  }
  return limits;
}

int threadCount(int ranksInMask, int ranksInGroup) {
  if (const char *setting = std::getenv("LFC_THREADS")) {
    constexpr int mostThreads = 4096;
    std::string_view text = setting;
    int threads = 0;
    const char *end = std::from_chars(text.begin(), text.end(), threads).ptr;
    if (end != text.end() || threads < 1 || threads > mostThreads)
      throw InputError("LFC_THREADS is '{}', but must be a whole number from 1 to {}; unset it to "
                       "use every processor",
                       text, mostThreads);
    return threads;
  }
  cpu_set_t allowed;
  int processors = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                       ? CPU_COUNT(&allowed)
                       : static_cast<int>(std::thread::hardware_concurrency());
  int threads = processors / ranksInMask;
  if (std::optional<double> quota = readGroupLimits().processors)
    threads = std::min(threads, static_cast<int>(std::ceil(*quota)) / ranksInGroup);
  return std::max(1, threads);
}

uint64_t memoryBytes() {
  struct sysinfo machine = {};
  sysinfo(&machine);
  std::optional<double> bytes =
      static_cast<double>(machine.totalram + machine.totalswap) * machine.mem_unit;
  tighten(bytes, readGroupLimits().memoryBytes);
  return static_cast<uint64_t>(*bytes);
}

uint64_t availableBytes() {
  std::ifstream facts("/proc/meminfo");
  for (std::string word; facts >> word;)
    if (uint64_t kibibytes = 0; word == "MemAvailable:" && facts >> kibibytes)
      return kibibytes << 10;
  return memoryBytes();
}

int64_t coreCacheBytes() {
  // Steps need it too, and asking the processor is slow in a virtual machine.
  static const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  return bytes > 0 ? bytes : int64_t{1} << 20;
}

} // namespace lfc::runtime::host
