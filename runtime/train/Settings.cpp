#include "runtime/train/Settings.h"

#include "runtime/step/Stepper.h"
#include "runtime/support/Hash.h"
#include "runtime/weights/TensorTable.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace lfc::runtime {
namespace {

constexpr std::array scheduleNames = {"constant", "linear", "cosine", "wsd"};
constexpr std::array decayShapeNames = {"linear", "cosine", "1-sqrt"};

std::string describe(double value) { return fmt::format("{:.9g}", value); }

std::string describe(std::optional<double> value) { return value ? describe(*value) : "none"; }

std::string describe(const std::optional<PhaseOptions> &from) {
  if (!from)
    return "none";
  return fmt::format("{{optimizer: {}, data: {}}}", from->keepOptimizer ? "keep" : "reset",
                     from->continueData ? "continue" : "restart");
}

} // namespace

std::string describeLayout(const schema::Artifact &artifact) {
  // The compiler may factor a degree into neighbouring axes, such as tp into tp_kv and tp_q.
  std::vector<std::pair<std::string_view, uint64_t>> degrees;
  for (const schema::MeshAxis *axis : *artifact.mesh()) {
    std::string_view name = axis->name()->string_view();
    name = name.substr(0, name.find('_'));
    if (degrees.empty() || degrees.back().first != name)
      degrees.emplace_back(name, 1);
    degrees.back().second *= axis->size();
  }
  std::string text;
  for (auto [name, size] : degrees)
    if (size > 1)
      text += fmt::format("{}{}={}", text.empty() ? "" : " x ", name, size);
  return text.empty() ? "one rank" : text;
}

Settings dataSettings(const schema::Artifact &artifact, const RunOptions &options,
                      const Data &data) {
  return {{"data.path", data.training.fingerprint()},
          {"data.pack", fmt::to_string(artifact.packed())},
          {"data.shuffle", fmt::to_string(options.data.shuffle)},
          {"data.validation (share)", describe(options.data.validationShare)},
          {"seeds.data", fmt::to_string(streamSeed(options, "data"))},
          {"seq_length", fmt::to_string(artifact.seq_length())}};
}

Settings predictionSetting(const schema::Artifact &artifact) {
  return {{"moe.mtp_loss (its layer)", trainsPrediction(artifact) ? "trained" : "not trained"}};
}

Settings fixedSettings(const schema::Artifact &artifact, const RunOptions &options,
                       const Data &data) {
  Settings settings = dataSettings(artifact, options, data);
  settings.merge(predictionSetting(artifact));
  settings[towerKey] = artifact.vision() ? "in the model" : "left out";
  if (const flatbuffers::String *graph = artifact.model()->graph())
    settings["graph"] = fmt::format("a file with the hash {:016x}", hashText(graph->string_view()));
  if (const flatbuffers::String *code = artifact.model()->code())
    settings[codeKey] = "files with the hash " + code->str();
  if (const flatbuffers::String *loss = artifact.model()->loss())
    settings["loss"] =
        fmt::format("a function with the hash {:016x}", hashText(loss->string_view()));
  if (const schema::Rollouts *rollouts = artifact.rollouts()) {
    settings["grpo.generations"] = fmt::to_string(rollouts->generations());
    settings["grpo.iterations"] = fmt::to_string(rollouts->iterations());
    settings["seeds.sampling"] = fmt::to_string(streamSeed(options, "sampling"));
  }
  settings["task"] = taskName(artifact.objective());
  settings["lora"] = artifact.adapter() ? artifact.adapter()->description()->str() : "none";
  settings["optimizer.name"] = artifact.optimizer()->name()->str();
  settings["optimizer.groups"] = artifact.optimizer()->groups()->str();
  settings["from"] = describe(options.from);
  for (std::string stream : {"init", "attention_dropout", "hidden_dropout"})
    settings["seeds." + stream] = fmt::to_string(streamSeed(options, stream));
  return settings;
}

Settings adjustableSettings(const schema::Artifact &artifact, const RunOptions &options,
                            const Data &data, const Plan &plan) {
  const OptimizerOptions &optimizer = options.optimizer;
  const LearningRate &rate = plan.learningRate;
  bool packsState = std::any_of(artifact.buckets()->begin(), artifact.buckets()->end(),
                                [](const schema::Bucket *bucket) { return bucket->packed(); });
  Settings settings = {
      {"steps", fmt::to_string(plan.steps)},
      {"global_batch_size", fmt::to_string(artifact.global_batch_size())},
      {"the layout", describeLayout(artifact)},
      {"data.validation", data.validation ? data.validation->fingerprint() : "none"},
      {"optimizer.state", packsState ? "8bit" : "f32"},
      {"optimizer.lr", describe(rate.peak)},
      {"optimizer.betas",
       fmt::format("[{}, {}]", describe(optimizer.beta1), describe(optimizer.beta2))},
      {"optimizer.eps", describe(optimizer.eps)},
      {"optimizer.weight_decay", describe(optimizer.weightDecay)},
      {"optimizer.clip_grad_norm", describe(optimizer.clipGradNorm)},
      {"optimizer.schedule", scheduleNames.at(static_cast<size_t>(rate.schedule))},
      {"optimizer.warmup_steps", fmt::to_string(rate.warmupSteps)}};
  settings.insert(options.expertKeys.begin(), options.expertKeys.end());
  if (artifact.optimizer()->slice_functions()->size() > 0)
    settings["Muon"] = artifact.optimizer()->muon()->str();
  const std::string task = taskName(artifact.objective());
  if (artifact.loss_settings())
    settings[task] = artifact.loss_settings()->str();
  if (artifact.rollouts() || artifact.teacher())
    settings[task + ".temperature"] = describe(options.temperature);
  if (artifact.objective() == schema::Objective::Grpo) {
    const auto &[rewards, epsilon, epsilonHigh] = options.policy;
    settings["grpo.epsilon"] = describe(epsilon);
    settings["grpo.epsilon_high"] = describe(epsilonHigh.value_or(epsilon));
    for (std::string &text = settings["grpo.rewards"];
         const auto &[source, function, weight] : rewards)
      text += fmt::format("{}{} x {}", text.empty() ? "" : " + ", describe(weight),
                          function.empty() ? source : function);
  }
  if (rate.schedule != Schedule::Constant) {
    settings["optimizer.min_lr"] = describe(rate.least);
    settings["optimizer.schedule_steps"] = fmt::to_string(rate.scheduleSteps);
  }
  if (rate.schedule == Schedule::Wsd) {
    settings["optimizer.decay_steps"] = fmt::to_string(rate.decaySteps);
    settings["optimizer.decay_shape"] = decayShapeNames.at(static_cast<size_t>(rate.decayShape));
  }
  return settings;
}

uint64_t runIdentity(const RunState &state) {
  if (auto kept = state.fixed.find(identityKey); kept != state.fixed.end())
    return std::strtoull(kept->second.c_str(), nullptr, 16);
  uint64_t hash = hashText(state.config);
  for (const auto &[key, value] : state.fixed)
    hash = hashText(value, hashText(key, hash));
  return hash;
}

std::vector<Difference> compareSettings(const Settings &before, const Settings &after) {
  std::vector<Difference> differences;
  for (const auto &[key, value] : before)
    if (auto other = after.find(key); other != after.end() && other->second != value)
      differences.push_back({key, value, other->second});
  return differences;
}

std::string describe(const Difference &difference) {
  return fmt::format("{} was {}, and is now {}", difference.key, difference.before,
                     difference.after);
}

std::string describe(const std::vector<Difference> &differences) {
  std::string list;
  for (const Difference &difference : differences)
    list += "\n  " + describe(difference);
  return list;
}

} // namespace lfc::runtime
