#include "tools/driver/Inspect.h"

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <cmath>
#include <functional>
#include <numeric>

namespace lfc::driver {
namespace {

uint64_t countParameters(const schema::Artifact &artifact) {
  uint64_t count = 0;
  for (const schema::Parameter *parameter : *artifact.model()->parameters())
    count += std::accumulate(parameter->shape()->begin(), parameter->shape()->end(), uint64_t{1},
                             std::multiplies());
  return count;
}

/// The commands that one training step runs, over all its micro-batches.
struct StepCommands {
  uint64_t launches = 0;
  uint64_t gemms = 0;
  uint64_t attentions = 0;
  uint64_t attentionGrads = 0;
};

StepCommands countCommands(const schema::Artifact &artifact) {
  StepCommands counts;
  for (const schema::Entry *entry : *artifact.programs()->Get(0)->entries()) {
    if (entry->name()->string_view() != "train")
      continue;
    for (const schema::Invocation *invocation : *entry->invocations())
      for (const schema::Command *command :
           *artifact.programs()->Get(0)->tasks()->Get(invocation->index())->commands()) {
        counts.launches += command->operation_type() == schema::Operation::Launch;
        counts.gemms += command->operation_type() == schema::Operation::Gemm;
        counts.attentions += command->operation_type() == schema::Operation::Attention;
        counts.attentionGrads += command->operation_type() == schema::Operation::AttentionGrad;
      }
  }
  return counts;
}

std::string withCommas(uint64_t count) {
  std::string digits = std::to_string(count);
  for (size_t end = digits.size(); end > 3; end -= 3)
    digits.insert(end - 3, ",");
  return digits;
}

std::string formatBytes(uint64_t bytes) {
  for (auto [unit, shift] : {std::pair{"GiB", 30}, {"MiB", 20}, {"KiB", 10}})
    if (bytes >> shift)
      return fmt::format("{:.2f} {}", std::ldexp(double(bytes), -shift), unit);
  return fmt::format("{} B", bytes);
}

std::string modelType(const schema::Artifact &artifact) {
  auto config = nlohmann::json::parse(artifact.model()->config()->string_view(), nullptr, false);
  return config.contains("model_type") && config["model_type"].is_string()
             ? config["model_type"].get<std::string>()
             : "unknown";
}

} // namespace

std::string summarize(const schema::Artifact &artifact) {
  return fmt::format("{} parameters, {}, recompute {}, {} of memory",
                     withCommas(countParameters(artifact)), artifact.precision()->str(),
                     artifact.recompute()->str(),
                     formatBytes(artifact.programs()->Get(0)->arena_bytes()));
}

std::string describeAsTable(const schema::Artifact &artifact) {
  std::string table;
  auto row = [&](std::string_view label, const std::string &value) {
    table += fmt::format("{:<16}{}\n", label, value);
  };
  StepCommands commands = countCommands(artifact);
  row("model",
      fmt::format("{}, {} parameters in {} tensors", modelType(artifact),
                  withCommas(countParameters(artifact)), artifact.model()->parameters()->size()));
  row("target", artifact.target()->name()->str() + ", 1 rank");
  row("precision", artifact.precision()->str());
  row("recompute", artifact.recompute()->str());
  row("step",
      fmt::format("{} rows of {} tokens, {} at a time; {:.3g} FLOP", artifact.global_batch_size(),
                  artifact.seq_length(), artifact.micro_batch_size(), artifact.step_flops()));
  row("peak memory",
      fmt::format("{:>10}", formatBytes(artifact.programs()->Get(0)->arena_bytes())));
  for (const schema::MemoryUse *use : *artifact.programs()->Get(0)->memory())
    row("  " + use->kind()->str(),
        fmt::format("{:>10} {:5.1f}%", formatBytes(use->bytes()),
                    100.0 * double(use->bytes()) /
                        double(artifact.programs()->Get(0)->arena_bytes())));
  row("kernels", fmt::format("{}, with {} launches a step", artifact.kernels()->size(),
                             withCommas(commands.launches)));
  row("library calls",
      fmt::format("{} matrix products, {} attention forward and {} backward a step",
                  withCommas(commands.gemms), withCommas(commands.attentions),
                  withCommas(commands.attentionGrads)));
  if (artifact.fallbacks()->size() == 0)
    row("fallbacks", "none");
  for (const flatbuffers::String *fallback : *artifact.fallbacks())
    row("fallback", fallback->str());
  row("compiler", artifact.compiler_version()->str());
  return table;
}

std::string describeAsJson(const schema::Artifact &artifact) {
  using Json = nlohmann::ordered_json;
  StepCommands commands = countCommands(artifact);
  Json memory = Json::object(), fallbacks = Json::array();
  for (const schema::MemoryUse *use : *artifact.programs()->Get(0)->memory())
    memory[use->kind()->str()] = use->bytes();
  for (const flatbuffers::String *fallback : *artifact.fallbacks())
    fallbacks.push_back(fallback->str());
  Json description = {
      {"model_type", modelType(artifact)},
      {"parameters", countParameters(artifact)},
      {"target", artifact.target()->name()->str()},
      {"ranks", 1},
      {"precision", artifact.precision()->str()},
      {"recompute", artifact.recompute()->str()},
      {"deterministic", artifact.deterministic()},
      {"seq_length", artifact.seq_length()},
      {"micro_batch_size", artifact.micro_batch_size()},
      {"global_batch_size", artifact.global_batch_size()},
      {"step_flops", artifact.step_flops()},
      {"peak_bytes", artifact.programs()->Get(0)->arena_bytes()},
      {"memory", memory},
      {"kernels", artifact.kernels()->size()},
      {"kernel_launches", commands.launches},
      {"library_calls",
       {{"gemm", commands.gemms},
        {"attention", commands.attentions},
        {"attention_grad", commands.attentionGrads}}},
      {"fallbacks", fallbacks},
      {"compiler_version", artifact.compiler_version()->str()},
      {"recipe", artifact.recipe()->str()},
  };
  return description.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

} // namespace lfc::driver
