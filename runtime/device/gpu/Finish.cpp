#include "runtime/device/gpu/Finish.h"

#include "runtime/artifact/ArtifactFile.h"
#include "runtime/device/gpu/base/Library.h"
#include "runtime/support/File.h"
#include "runtime/support/Subprocess.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace lfc::runtime {
namespace {

std::string findCompiler(const gpu::Binding &binding) {
  std::vector<std::string> places = binding.places("code.compiler");
  for (std::string &place : places) {
    if (std::optional<std::string> found = findProgram(place))
      return *found;
    if (place.find('/') == std::string::npos)
      place += " on PATH";
  }
  throw gpu::Absent("there is no compiler for {} here: looked for {}; {}", binding.target,
                    fmt::join(places, ", "), binding.adviceOnSdk());
}

std::string compile(const gpu::Binding &binding, std::string_view text) {
  std::vector<std::string> command = {findCompiler(binding)};
  TemporaryFolder folder;
  std::string source =
      folder / std::filesystem::path("kernels." + binding.text("code.extension")).filename();
  std::string output = folder / "kernels.out";
  writeFile(source, text);
  for (std::string argument : binding.list("code.arguments")) {
    for (const auto &[name, value] :
         {std::pair{"source", source}, {"output", output}, {"chip", binding.text("chip")}})
      argument = gpu::substitute(argument, name, value);
    command.push_back(argument);
  }
  Ended ended = runCommand(command);
  std::string code = ended.status == 0 && isFile(output) ? readFile(output) : "";
  if (code.empty())
    throw InputError("`{}` made no code, and ended with status {}; check `code` in the description "
                     "of {}. `lfc compile --emit=source` prints what it was given. It said:\n{}",
                     fmt::join(command, " "), ended.status, binding.target,
                     ended.output.substr(0, 4000));
  return code;
}

} // namespace

bool isUnfinished(const schema::Artifact &artifact) {
  return std::ranges::any_of(*artifact.modules(), [](const schema::Module *module) {
    return module->source() && module->code()->size() == 0;
  });
}

std::string finishArtifact(const schema::Artifact &artifact) {
  gpu::Binding binding(*artifact.target());
  if (!binding.has("code.compiler"))
    throw InputError("an artifact for {} needs no finishing", binding.target);
  binding.setEnvironment();
  schema::ArtifactT copy;
  artifact.UnPackTo(&copy);
  for (const auto &module : copy.modules) {
    if (module->optional && module->source.empty())
      continue;
    try {
      std::string code = compile(binding, module->source);
      module->code.assign(code.begin(), code.end());
    } catch (const InputError &error) {
      if (!module->optional)
        throw;
      fmt::print(stderr, "warning: the artifact will run without its tensor-core kernels: {}\n",
                 error.what());
      module->source.clear();
      module->code.clear();
    }
  }
  flatbuffers::FlatBufferBuilder builder;
  FinishArtifactBuffer(builder, schema::Artifact::Pack(builder, &copy));
  return sealArtifact(
      {reinterpret_cast<const char *>(builder.GetBufferPointer()), builder.GetSize()});
}

} // namespace lfc::runtime
