#include "tools/lib/compiler/FindTarget.h"

#include "runtime/support/Error.h"
#include "tools/lib/compiler/targets/Descriptions.h"

#include <fmt/ranges.h>

namespace lfc {
namespace {

using codegen::Target;

Target targetOf(const codegen::HostDescription &host) {
  return {"cpu:" + (host.cpu == "generic" ? host.architecture : host.cpu), host, std::nullopt};
}

codegen::HostDescription thisHost() {
  if (std::optional<codegen::HostDescription> host = codegen::detectHost())
    return *host;
  throw InputError("this processor is not one that lfc writes code for: it needs x86-64 with "
                   "SSE4.2, or AArch64");
}

bool hasRoute(const Target &target) {
  return target.gpu->code.route != codegen::CodeDescription::Route::None;
}

} // namespace

std::vector<Target> cpuTargets() {
  std::vector<Target> all;
  for (const codegen::HostDescription &level : codegen::hostLevels())
    all.push_back(targetOf(level));
  return all;
}

Target findTarget(const std::string &name) {
  if (name == "cpu")
    return targetOf(thisHost());
  for (Target &cpu : cpuTargets())
    if (cpu.name == name)
      return cpu;

  constexpr std::string_view prefix = "emulated:";
  bool isEmulated = name.starts_with(prefix);
  std::optional<Target> found = targets::findGpu(name.substr(isEmulated ? prefix.size() : 0));
  if (found && isEmulated)
    return {std::string(prefix) + found->name, thisHost(), found->gpu};
  if (found && !hasRoute(*found))
    throw InputError("target is {0}, whose description has no code.route; add one, or use "
                     "emulated:{0}",
                     name);
  if (found)
    return *found;

  std::vector<std::string> chips;
  for (const Target &target : targets::shippedGpus())
    if (hasRoute(target) && target.name.ends_with(target.gpu->chip))
      chips.push_back(target.name);
  throw InputError("target is {}, but lfc knows auto, cpu, {}, a description's .yaml file, and "
                   "emulated: before a GPU; `lfc targets` lists GPUs by name too",
                   name, fmt::join(chips, ", "));
}

} // namespace lfc
