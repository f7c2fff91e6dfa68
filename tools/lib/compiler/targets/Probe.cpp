#include "tools/lib/compiler/targets/Probe.h"

#include "tools/lib/compiler/targets/Descriptions.h"

#include <set>

namespace lfc::targets {
namespace {

using runtime::gpu::Binding;

/// A chip's own version comes first in its list. Failing that, the newest whose code runs there.
std::string targetFor(const std::string &vendor, const std::string &version) {
  std::string found;
  for (const codegen::Target &target : shippedGpus()) {
    Binding binding = bindingOf(target);
    if (target.name != vendor + ":" + target.gpu->chip || !binding.lists("versions", version))
      continue;
    found = target.name;
    if (binding.text("versions") == version)
      break;
  }
  return found;
}

Probe probe(const Binding &binding) {
  Probe found{binding.text("name")};
  try {
    found.gpu = runtime::gpu::GpuInfo::first(binding);
    found.target = targetFor(found.vendor, found.gpu->version);
    if (found.target.empty())
      found.obstacle = fmt::format("the {} has version {}, which no {} target runs on; "
                                   "docs/porting.md says how to describe it",
                                   found.gpu->name, found.gpu->version, found.vendor);
  } catch (const std::runtime_error &error) {
    found.obstacle = error.what();
    found.isAbsent = dynamic_cast<const runtime::gpu::Absent *>(&error) != nullptr;
  }
  return found;
}

/// The first target of each.
std::vector<Binding> drivers() {
  std::vector<Binding> bindings;
  std::set<std::string> seen;
  for (const codegen::Target &target : shippedGpus())
    if (Binding binding = bindingOf(target);
        binding.has("driver.files") && seen.insert(binding.text("driver.files")).second) {
      binding.target = binding.text("name");
      bindings.push_back(binding);
    }
  return bindings;
}

} // namespace

Binding bindingOf(const codegen::Target &target) { return {target.name, target.gpu->settings}; }

std::vector<Probe> probeMachine() {
  std::vector<Probe> probes;
  for (const Binding &binding : drivers())
    probes.push_back(probe(binding));
  return probes;
}

std::optional<Probe> detectGpu() {
  for (const Binding &binding : drivers()) {
    Probe found = probe(binding);
    if (!found.target.empty())
      return found;
    if (!found.isAbsent)
      fmt::print(stderr, "warning: no {} GPU is used: {}\n", found.vendor, found.obstacle);
  }
  return std::nullopt;
}

} // namespace lfc::targets
