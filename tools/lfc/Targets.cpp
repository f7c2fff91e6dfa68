#include "tools/lfc/Commands.h"
#include "tools/lib/compiler/FindTarget.h"
#include "tools/lib/compiler/targets/Descriptions.h"
#include "tools/lib/compiler/targets/Probe.h"
#include "tools/lib/conformance/staging/Staging.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace lfc::driver {
namespace {

std::string rowOf(const codegen::Target &target) {
  runtime::gpu::Binding binding = targets::bindingOf(target);
  const codegen::GpuDescription &gpu = *target.gpu;
  std::vector<std::string> libraries;
  for (const char *key : {"products.library", "attention.library", "experts.library"})
    if (binding.has(key))
      libraries.push_back(binding.text(key));
  return fmt::format("{:<16}{:<30}{:>4} GiB{:>6}  {:<8}{}\n", target.name, binding.text("card"),
                     gpu.usableBytes >> 30, gpu.warpWidth, binding.text("code.route"),
                     fmt::join(libraries, ", "));
}

std::string lineOf(const targets::Probe &probe) {
  if (probe.target.empty())
    return fmt::format("  {:<16}{}{}\n", probe.vendor,
                       probe.isAbsent ? "none: " : "unusable: ", probe.obstacle);
  return fmt::format("  {:<16}{} x {}, version {}, {:.0f} GiB\n", probe.target, probe.gpu->count,
                     probe.gpu->name, probe.gpu->version, probe.gpu->totalBytes / 0x1p30);
}

std::string listTargets() {
  std::string text = fmt::format("{:<16}{:<30}{:>8}{:>6}  {:<8}{}\n", "target", "GPU", "usable",
                                 "warp", "route", "libraries");
  for (const codegen::Target &target : targets::shippedGpus())
    if (target.gpu->code.route != codegen::CodeDescription::Route::None)
      text += rowOf(target);
  for (const codegen::Target &target : cpuTargets())
    text += target.name + "\n";
  text += "\nA target may also be a description's .yaml file, or emulated: before a GPU. "
          "docs/capabilities.md\nsays what has run where.\n\nThis machine:\n";
  text += fmt::format("  {}\n", findTarget("cpu").name);
  for (const targets::Probe &probe : targets::probeMachine())
    text += lineOf(probe);
  return text;
}

/// As a file that `target` accepts.
std::string showTarget(const std::string &name) {
  codegen::Target target = findTarget(name);
  if (!target.gpu)
    throw InputError("{} is a CPU, which has no description; `lfc targets` lists the GPUs", name);
  std::string text;
  std::string_view previous;
  for (const auto &[key, values] : target.gpu->settings) {
    size_t start = 0, indent = 0;
    for (size_t dot = 0; (dot = key.find('.', start)) != std::string::npos;
         start = dot + 1, indent += 2)
      if (!previous.starts_with(key.substr(0, dot + 1)))
        text += fmt::format("{:{}}{}:\n", "", indent, key.substr(start, dot - start));
    recipe::Node list{recipe::Node::Kind::List};
    std::ranges::transform(values, std::back_inserter(list.children),
                           [](const std::string &value) { return recipe::Node::scalar(value); });
    text += fmt::format("{:{}}{}: {}\n", "", indent, key.substr(start),
                        recipe::toYaml(values.size() == 1 ? list.children[0] : list));
    previous = key;
  }
  return text;
}

} // namespace

void targetsCommand(CommandLine &line) {
  conformance::TargetOptions options;
  line.examples("  lfc targets\n"
                "  lfc targets rocm:mi300x > my-gpu.yaml\n"
                "  lfc targets --check my-gpu.yaml -o report.json\n"
                "  lfc targets --check cuda:sm_90 --stage suite");
  CLI::Option *name = line.option("TARGET", options.target, "Print its description");
  bool checks = false;
  CLI::Option *check =
      line.flag("--check", checks, "Run the conformance suite on TARGET")->needs(name);
  line.option("-o,--output FILE", options.run.report, "The report; conformance.json by default")
      ->needs(check);
  line.option("--only NAMES", options.run.only, "Just these checks, with commas between")
      ->delimiter(',')
      ->needs(check);
  line.flag("--compile-only", options.compileOnly, "Needs no GPU")->needs(check);
  line.option("--stage DIR", options.stage, "Do not run, but fill a folder for lfc-run --check")
      ->needs(check)
      ->excludes("--compile-only", "--output");
  line.parse();
  if (checks)
    line.status = conformance::checkTarget(options) ? exitDone : exitFailed;
  else
    fmt::print("{}", options.target.empty() ? listTargets() : showTarget(options.target));
}

} // namespace lfc::driver
