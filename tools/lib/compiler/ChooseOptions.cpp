#include "tools/lib/compiler/ChooseOptions.h"

#include "runtime/support/File.h"
#include "tools/lib/compiler/FindTarget.h"
#include "tools/lib/compiler/targets/Probe.h"

#include <unistd.h>

#include <fstream>

namespace lfc {
namespace {

std::string readMlirFile(const std::string &key, const fs::path &file) {
  if (!isFile(file))
    throw InputError("{} is {}, which is no file; a path in a recipe is relative to the recipe",
                     key, file.string());
  return readFile(file);
}

runtime::gpu::GpuInfo gpuFor(const codegen::Target &target, const std::string &written) try {
  auto gpu = runtime::gpu::GpuInfo::first(targets::bindingOf(target));
  gpu.checkVersion();
  return gpu;
} catch (const runtime::gpu::Absent &error) {
  throw InputError(
      "target is {0}, but this machine has no GPU that lfc can use: {1}. Otherwise set "
      "target=cpu or target=emulated:{0}, or add --stage DIR to run elsewhere",
      written, error.what());
}

} // namespace

uint64_t hostMemory() {
  uint64_t least = uint64_t(sysconf(_SC_PHYS_PAGES)) * uint64_t(sysconf(_SC_PAGESIZE));
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    bool unified = line.starts_with("0::");
    if (!unified && line.find(":memory:") == std::string::npos)
      continue;
    fs::path root = unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory";
    fs::path group = line.substr(line.find(":/") + 2);
    for (;; group = group.parent_path()) {
      std::ifstream file(root / group / (unified ? "memory.max" : "memory.limit_in_bytes"));
      if (uint64_t limit = 0; file >> limit)
        least = std::min(least, limit);
      if (!group.has_relative_path())
        break;
    }
  }
  return least;
}

CompileOptions chooseOptions(const recipe::Recipe &recipe, RunsOn runsOn) {
  targets::Probe found{.target = recipe.target};
  if (recipe.target == "auto")
    found = targets::detectGpu().value_or(targets::Probe{.target = "cpu"});
  CompileOptions options{recipe};
  const codegen::Target &target = options.target = findTarget(found.target);
  if (!found.gpu && runsOn == RunsOn::ThisMachine && !target.host)
    found.gpu = gpuFor(target, recipe.target);

  options.memoryLimit = recipe.memoryLimit.bytes;
  uint64_t ranksHere = runsOn == RunsOn::ThisMachine ? recipe.parallel.ranks() : 1;
  if (recipe.memoryLimit.automatic)
    options.memoryLimit = found.gpu      ? found.gpu->usableBytes()
                          : !target.host ? target.gpu->usableBytes
                                         : hostMemory() / ranksHere;
  if (recipe.graph)
    options.graph = {*recipe.graph, readMlirFile("graph", *recipe.graph)};
  for (size_t number = 0; number < options.optimization.rules.size(); ++number)
    if (auto *written = std::get_if<WrittenSlices>(&options.optimization.rules[number].slice))
      written->source =
          readMlirFile(fmt::format("optimizer.groups[{}].slice.file", number), written->file);
  return options;
}

} // namespace lfc
