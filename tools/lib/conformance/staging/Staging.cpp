#include "tools/lib/conformance/staging/Staging.h"

#include "runtime/artifact/ArtifactFile.h"
#include "runtime/artifact/Mesh.h"
#include "tools/lib/NewFolder.h"
#include "tools/lib/Program.h"
#include "tools/lib/compiler/FindTarget.h"
#include "tools/lib/compiler/targets/Descriptions.h"
#include "tools/lib/compiler/targets/Probe.h"
#include "tools/lib/conformance/Manifest.h"
#include "tools/lib/conformance/staging/Checks.h"

#include <algorithm>
#include <cmath>

namespace lfc::conformance {
namespace {

using Words = std::vector<std::string>;

constexpr std::string_view emulated = "emulated:";

Words checkNames() {
  Words names;
  std::ranges::transform(allChecks(), std::back_inserter(names), &Check::name);
  return names;
}

codegen::Target findGpuTarget(const std::string &name) {
  codegen::Target target = findTarget(name);
  if (!target.gpu)
    throw InputError("--check is {}, which the checks compare with; name a GPU's target", name);
  for (const auto &[key, reason] : target.gpu->settings)
    if (key.starts_with(failuresSection))
      requireCheck(key.substr(failuresSection.size()), "known_failures of " + name, checkNames());
  return target;
}

/// The compiler's note, if the library that the check is about does not get the work.
std::string fallbackIn(const schema::Artifact &artifact, const Check &check) {
  std::string_view needs = check.needs, library = needs.substr(0, needs.find('.'));
  if (library != "attention" && library != "experts")
    return "";
  for (const flatbuffers::String *note : *artifact.fallbacks())
    if (std::string text = note->str(); text.substr(0, text.find(':')).find(library) != text.npos &&
                                        text.find("generated kernel") != text.npos)
      return text;
  return "";
}

/// Each result may be off by a multiple of what rounding moved it. As that may be little by chance,
/// the median tensor's move is the least that counts, and a third of it for a loss or a norm, in
/// which errors largely cancel.
void tighten(Expectations &expected, const Results &unrounded, double timesRounding) {
  std::map<std::string, double> moves;
  std::vector<double> ofTensors;
  for (const auto &[name, wanted] : expected) {
    moves[name] = distance(unrounded.at(name), wanted.values);
    if (moves[name] > 0 && wanted.values.size() > 1)
      ofTensors.push_back(moves[name]);
  }
  if (ofTensors.empty())
    throw RunError("the CPU gave the same results in f32, so nothing was rounded");
  std::ranges::sort(ofTensors);
  double median = ofTensors[ofTensors.size() / 2];
  for (auto &[name, wanted] : expected) {
    double least = wanted.values.size() > 1 ? median : median / 3;
    wanted.tolerance = std::min(wanted.tolerance, timesRounding * std::max(moves[name], least));
  }
}

class Stager {
public:
  Stager(const TargetOptions &options, const codegen::Target &target)
      : options(options), target(target), binding(targets::bindingOf(target)) {}

  /// Returns whether every check that the target supports is ready.
  bool fill(const fs::path &folder) const {
    Manifest manifest{target.name.substr(target.host ? emulated.size() : 0), target.isEmulated(),
                      options.compileOnly, target.gpu->settings};
    bool isReady = true;
    for (const Check &check : allChecks()) {
      if (!options.run.only.empty() && std::ranges::count(options.run.only, check.name) == 0)
        continue;
      const StagedCheck &staged = manifest.checks.emplace_back(stage(check, folder / check.name));
      fmt::print(stderr, "{:<21}{}{}\n", check.name,
                 staged.status.empty() ? "staged" : staged.status + ": ", staged.detail);
      isReady &=
          staged.status != "failed" || binding.has(std::string(failuresSection) + check.name);
    }
    manifest.write(folder);
    return isReady;
  }

private:
  StagedCheck stage(const Check &check, const fs::path &folder) const {
    StagedCheck staged{.name = check.name,
                       .covers = check.covers,
                       .callsLibraries = !check.libraries.empty() || !check.layout.empty(),
                       .procedure = check.procedure};
    if (!binding.has(check.needs)) {
      staged.status = "unsupported";
      staged.detail = fmt::format("the description has no {}", check.needs);
      return staged;
    }
    try {
      writeSources(check);
      Words own = check.layout;
      own.push_back("target=" + recipe::quote(targetFor(check)));
      build(check, own, folder);
      auto artifact = runtime::ArtifactFile::load(folder / stagedArtifactName);
      staged.ranks = runtime::rankCount(*artifact);
      staged.callsLibraries |= artifact->programs()->Get(0)->host_bytes() > 0; // the driver copies
      staged.fallback = fallbackIn(*artifact, check);
      if (!options.compileOnly)
        staged.expected = expect(check);
    } catch (const std::runtime_error &error) {
      staged.status = "failed";
      staged.detail = error.what();
    }
    return staged;
  }

  fs::path sources(const Check &check) const { return scratch / check.name; }

  void call(Words command, const Words &settings = {}) const {
    command.insert(command.begin(), thisProgram());
    command.insert(command.end(), settings.begin(), settings.end());
    // Nothing that an earlier run compiled may count.
    runChild(command, scratch / "cache");
  }

  void writeSources(const Check &check) const {
    fs::path folder = sources(check);
    createFolder(folder);
    writeFile(folder / "config.json", configOf(check));
    writeFile(folder / "recipe.yaml", fmt::format("{}data: {{path: {}, shuffle: false}}\n",
                                                  recipeText, writeData(check.data, folder)));
    if (check.procedure != Procedure::Serve)
      return;
    // A server draws no weights of its own.
    call({"train", folder / "recipe.yaml", "target=cpu", "steps=1",
          pathSetting("output", folder / "run")});
    call({"export", folder / "run", "-o", folder / "model"});
  }

  /// Writes the target's description without the libraries that the check leaves out.
  std::string targetFor(const Check &check) const {
    std::string base = options.target.substr(target.host ? emulated.size() : 0);
    std::string text =
        fmt::format("name: {}\nlike: {}\n", recipe::quote(binding.text("name")),
                    recipe::quote(targets::fileOf(base) ? fs::absolute(base).string() : base));
    for (const char *library : {"products", "experts", "attention"})
      if (std::ranges::count(check.libraries, library) == 0)
        text += fmt::format("{}: none\n", library);
      else if (library == std::string_view("products") &&
               std::ranges::count(check.libraries, "experts") == 0 && target.gpu->hasFp8Blocks)
        text += "products: {fp8: tensor}\n"; // blocks need the experts' library too
    fs::path file = sources(check) / "target.yaml";
    writeFile(file, text);
    return fmt::format("{}{}", target.host ? emulated : "", file.string());
  }

  /// Fills a folder that `runTrial` takes.
  void build(const Check &check, Words settings, const fs::path &folder) const {
    settings.insert(settings.begin(), check.settings.begin(), check.settings.end());
    if (check.procedure != Procedure::Serve)
      return call({"train", sources(check) / "recipe.yaml", "--stage", folder}, settings);
    createFolder(folder);
    fs::copy(sources(check) / "model", folder / "model");
    writeFile(folder / stagedRunFileName, "model: ./model\n");
    writeFile(folder / requestsFile, servedRequests());
    call({"generate", folder / "model", fmt::format("--batch={}", servedBatch),
          fmt::format("--length={}", servedLength), "--compile-to", folder / stagedArtifactName},
         settings);
  }

  Results onCpu(const Check &check, const char *name) const {
    build(check, {"target=cpu"}, sources(check) / name);
    return runTrial(check.procedure, lfcRunProgram(), sources(check) / name);
  }

  Expectations expect(const Check &check) const {
    Expectations expected;
    for (const auto &[name, values] : onCpu(check, "cpu")) {
      if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); }))
        throw RunError("on the CPU, {} is not finite", name);
      expected[name] = {values, check.tolerance.most};
    }
    if (check.tolerance.timesRounding > 0) {
      Check unrounded = check;
      std::erase_if(unrounded.settings, [](const std::string &setting) {
        return setting.starts_with("precision=") || setting.starts_with("fp8.");
      });
      unrounded.settings.emplace_back("precision=f32");
      tighten(expected, onCpu(unrounded, "f32"), check.tolerance.timesRounding);
    }
    return expected;
  }

  const TargetOptions &options;
  const codegen::Target &target;
  runtime::gpu::Binding binding;
  TemporaryFolder scratch;
};

} // namespace

bool checkTarget(const TargetOptions &options) {
  for (const std::string &name : options.run.only)
    requireCheck(name, "--only", checkNames());
  codegen::Target target = findGpuTarget(options.target);
  Stager stager(options, target);
  if (options.stage) {
    NewFolder draft(*options.stage, "--stage");
    bool isReady = stager.fill(draft.path());
    draft.publish();
    fmt::print(stderr, "staged; to check, run: lfc-run --check {}\n", *options.stage);
    return isReady;
  }
  // Staging takes minutes, so what would stop the run is found first.
  if (!target.host && !options.compileOnly)
    findGpu(targets::bindingOf(target),
            "add --compile-only or --stage DIR, or check emulated:" + options.target);
  publishFile(options.run.report, "");
  TemporaryFolder scratch;
  createFolder(scratch / "suite");
  stager.fill(scratch / "suite");
  return runSuite(lfcRunProgram(), scratch / "suite", options.run);
}

} // namespace lfc::conformance
