#include "models/blocks/RopeFrequencies.h"

#include <numbers>

using namespace llvm;

namespace lfc::models {
namespace {

using RopeDialect = RopeSettings::Dialect;

/// The top level's wins.
int64_t readTrainedLength(Config &config, Config &rope, int64_t fallback) {
  StringRef key = "original_max_position_embeddings";
  return config.size(key, rope.size(key, fallback));
}

/// Llama 3 divides the low frequencies by `factor`, keeps the high ones, and blends the rest.
void applyLlama3(Config &config, Config &rope, int64_t maxPositions,
                 MutableArrayRef<float> frequencies) {
  double factor = rope.positive("factor");
  double low = rope.positive("low_freq_factor"), high = rope.positive("high_freq_factor");
  if (high < low)
    throw ConfigError("RoPE's high_freq_factor is {0}, but must be at least low_freq_factor, {1}",
                      high, low);
  int64_t trained = readTrainedLength(config, rope, maxPositions);
  for (float &frequency : frequencies) {
    double turns = trained * frequency / (2 * std::numbers::pi);
    double kept = turns >= high ? 1 : turns <= low ? 0 : (turns - low) / (high - low);
    frequency *= kept + (1 - kept) / factor;
  }
}

/// YaRN lowers the frequencies that turn less than `beta_slow` times in the trained length, keeps
/// those that turn over `beta_fast` times, blends the rest by their index, and sharpens the scores.
void applyYarn(Config &config, Config &rope, int64_t maxPositions, double base,
               RopeFrequencies &result) {
  auto trained = static_cast<double>(readTrainedLength(config, rope, maxPositions));
  double factor = rope.positive("factor", maxPositions / trained);
  auto count = static_cast<double>(result.frequencies.size());
  auto indexThatTurns = [&](double times) {
    return count * std::log(trained / (times * 2 * std::numbers::pi)) / std::log(base);
  };
  double fast = indexThatTurns(rope.positive("beta_fast", 32));
  double slow = indexThatTurns(rope.positive("beta_slow", 1));
  if (rope.flag("truncate", true))
    std::tie(fast, slow) = std::pair(std::floor(fast), std::ceil(slow));
  fast = std::max(fast, 0.0);
  slow = std::min(slow, 2 * count - 1);
  for (auto [number, frequency] : llvm::enumerate(result.frequencies)) {
    double lowered = std::clamp((number - fast) / (slow == fast ? 0.001 : slow - fast), 0.0, 1.0);
    frequency *= 1 - lowered + lowered / factor;
  }

  auto gain = [&](double weight) { return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1; };
  bool ofRope = rope.hasNonZero("mscale"), ofAll = rope.hasNonZero("mscale_all_dim");
  double all = ofAll ? gain(rope.positive("mscale_all_dim")) : 1;
  result.attentionFactor = rope.positive(
      "attention_factor", ofRope && ofAll ? gain(rope.positive("mscale")) / all : gain(1));
  result.scoreFactor = all * all;
}

/// The object with RoPE's settings. As in transformers, the older key wins, and whole.
Config readRopeObject(Config &config) {
  Config newer = config.object("rope_parameters"), older = config.object("rope_scaling");
  if (older.isEmpty()) {
    if (newer.has("factor"))
      config.hide("rope_scaling", "rope_parameters");
    if (newer.has("rope_theta"))
      config.hide("rope_theta", "rope_parameters.rope_theta");
    return newer;
  }
  config.hide("rope_parameters", "rope_scaling");
  if (older.has("rope_theta"))
    config.hide("rope_theta", "rope_scaling.rope_theta");
  else if (newer.has("rope_theta") && !config.has("rope_theta"))
    throw ConfigError("rope_scaling takes the place of rope_parameters, whose rope_theta would be "
                      "lost; put all of RoPE's settings in one of the two");
  return older;
}

Config readRopeOfLayers(Config &config, const RopeSettings &settings) {
  Config byType = config.object("rope_parameters"), older = config.object("rope_scaling");
  if (byType.has("rope_type") || byType.has("rope_theta") ||
      (!byType.isEmpty() && !older.isEmpty()))
    throw ConfigError("this family needs RoPE's settings either in rope_parameters, under a key "
                      "for each type of layer, such as {0}, or in rope_scaling and rope_theta",
                      settings.scaledType);
  Config own = byType.object(settings.layerType);
  if (own.has("rope_theta"))
    config.hide(settings.thetaKey, "rope_parameters");
  return settings.layerType == settings.scaledType && !older.isEmpty() ? older : own;
}

/// LongRoPE has a divisor for each frequency: one set for sequences within the trained length, and
/// one for longer ones.
void applyLongRope(Config &config, Config &rope, RopeDialect dialect, int64_t maxPositions,
                   RopeFrequencies &result) {
  StringRef key = "original_max_position_embeddings";
  int64_t trained = readTrainedLength(config, rope, maxPositions);
  if (dialect == RopeDialect::Phi3) // whose top level always has one
    trained = config.size(key, 4096);
  else if (dialect == RopeDialect::Phimoe)
    trained = rope.size(key, trained);
  auto dividedBy = [&](StringRef divisors) {
    SmallVector<float> divided = result.frequencies;
    for (auto [frequency, divisor] :
         zip_equal(divided, rope.positives(divisors, std::ssize(divided))))
      frequency /= divisor;
    return divided;
  };
  SmallVector<float> shorter = dividedBy("short_factor");

  double factor = rope.positive("factor", 1.0 * maxPositions / trained);
  result.attentionFactor = rope.positive(
      "attention_factor", factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(trained)));
  LongSequences longer{trained, dividedBy("long_factor"), result.attentionFactor};
  if (dialect == RopeDialect::Phimoe) {
    result.attentionFactor = rope.positive("short_mscale");
    longer.attentionFactor = rope.positive("long_mscale");
  }
  result.frequencies = shorter;
  result.whenLong = longer;
}

void applyDynamic(Config &rope, RopeDialect dialect, int64_t maxPositions, float base,
                  RopeFrequencies &result) {
  int64_t count = std::ssize(result.frequencies);
  if (dialect != RopeDialect::Hunyuan || !rope.has("alpha")) {
    result.whenLong = {maxPositions, result.frequencies, 1, rope.positive("factor")};
    return;
  }
  for (const char *idle : {"factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"})
    rope.positive(idle, 1);
  base *= std::pow(rope.positive("alpha"), count / (count - 1.0));
  result.frequencies = fallingFrequencies(base, count);
}

/// The first frequencies are those of a whole head, and the pairs after them do not turn.
void applyProportional(Config &rope, MutableArrayRef<float> frequencies) {
  double share = std::min(rope.positive("partial_rotary_factor", 1), 1.0);
  auto turning = static_cast<size_t>(share * static_cast<double>(frequencies.size()));
  for (auto [number, frequency] : llvm::enumerate(frequencies))
    frequency = number < turning ? frequency / rope.positive("factor", 1) : 0;
}

int64_t readRotatedSize(Config &config, Config &rope, const RopeSettings &settings,
                        int64_t headSize) {
  StringRef key = "partial_rotary_factor";
  if (!settings.rotaryFactor)
    for (Config *level : {&config, &rope})
      level->refuseUnless(key, 1);
  double factor = rope.positive(
      key, config.positive(key, config.isNull(key) ? 1 : settings.rotaryFactor.value_or(1)));
  if (rope.has(key))
    config.hide(key, "rope_parameters.partial_rotary_factor");
  if (factor == 1 && headSize % 2 != 0)
    throw ConfigError("the head size is {0}, but RoPE needs an even one; set head_dim", headSize);
  auto size = static_cast<int64_t>(headSize * std::min(factor, 2.0));
  if (size < 2 || size > headSize || size % 2 != 0)
    throw ConfigError("{0} is {1}, but must leave an even part of a head's {2} elements", key,
                      asWritten(factor), headSize);
  return size;
}

std::string readKind(Config &rope, RopeDialect dialect) {
  SmallVector<StringRef> kinds = {"default", "dynamic", "linear", "llama3", "longrope", "yarn"};
  if (dialect == RopeDialect::Phi3)
    kinds = {"default", "longrope", "su", "yarn"};
  else if (dialect == RopeDialect::Phimoe)
    kinds = {"default", "longrope"};
  else if (dialect == RopeDialect::Gemma4)
    kinds = {"default", "linear", "proportional"};
  std::string kind = rope.choice(rope.either("rope_type", "type"), "default", kinds);
  return dialect == RopeDialect::Phi3 && kind != "default" ? "longrope" : kind;
}

SmallVector<int32_t> readRopeAxes(Config &rope, const RopeSettings &settings, int64_t count) {
  const bool takesTurns = settings.interleavesSections;
  rope.refuseUnless("mrope_interleaved", takesTurns);
  const std::vector<int64_t> sections =
      rope.has("mrope_section") ? rope.integers("mrope_section") : settings.sections;
  const int64_t size = std::ssize(settings.sections);
  if (std::ssize(sections) != size ||
      any_of(sections, [](int64_t each) { return each < 0 || each > Config::widest; }) ||
      (!takesTurns && sum_of(sections) != count))
    throw ConfigError("mrope_section is [{0}], but must be {1} numbers that add up to half the "
                      "head size, {2}",
                      make_range(sections.begin(), sections.end()), size, count);
  SmallVector<int32_t> axes;
  if (takesTurns) // the first axis has all that the others leave
    for (int64_t index : seq(count))
      axes.push_back(index / size < sections[index % size] ? index % size : 0);
  else
    for (auto [axis, section] : enumerate(sections))
      axes.append(section, axis);
  return axes;
}

} // namespace

SmallVector<float> fallingFrequencies(float base, int64_t count) {
  return map_to_vector(
      seq(count), [&](int64_t i) { return 1 / std::pow(base, static_cast<float>(i) / count); });
}

RopeFrequencies readRopeFrequencies(Config &config, const RopeSettings &settings,
                                    int64_t headSize) {
  int64_t maxPositions =
      config.integer("max_position_embeddings", settings.maxPositions, 1, INT32_MAX);
  Config silent(nlohmann::json::object());
  Config &top = settings.dialect == RopeDialect::Fixed ? silent : config;
  Config rope = settings.layerType.empty() ? readRopeObject(top) : readRopeOfLayers(top, settings);
  if (rope.isEmpty() && !settings.fallback.empty())
    rope = Config(settings.fallback);
  std::string kind = readKind(rope, settings.dialect);
  top.refuseUnless("rope_interleaved", false);
  top.refuseUnless("use_mrope", false);
  int64_t count =
      readRotatedSize(top, kind == "proportional" ? silent : rope, settings, headSize) / 2;
  auto base = static_cast<float>(
      rope.positive("rope_theta", top.positive(settings.thetaKey, settings.theta)));

  RopeFrequencies result{fallingFrequencies(base, count)};
  if (kind == "llama3")
    applyLlama3(top, rope, maxPositions, result.frequencies);
  else if (kind == "yarn")
    applyYarn(top, rope, maxPositions, base, result);
  else if (kind == "longrope")
    applyLongRope(top, rope, settings.dialect, maxPositions, result);
  else if (kind == "dynamic" && count > 1)
    applyDynamic(rope, settings.dialect, maxPositions, base, result);
  else if (kind == "proportional")
    applyProportional(rope, result.frequencies);
  else if (kind == "linear")
    for (float &frequency : result.frequencies)
      frequency /= rope.positive("factor");
  if (settings.dialect == RopeDialect::DeepseekV4 && kind == "yarn" && top.has("rope_scaling"))
    result.attentionFactor = rope.positive("attention_factor", 1);
  for (float &frequency : result.frequencies)
    frequency /= settings.positionDivisor;
  if (!settings.sections.empty())
    result.axes = readRopeAxes(rope, settings, count);
  if (settings.scalesQueries) {
    if (rope.isEmpty())
      throw ConfigError("rope_parameters is missing, which this family needs; take the published "
                        "model's");
    result.queryGain = rope.fraction("llama_4_scaling_beta", 0);
    result.queryPeriod = rope.size("original_max_position_embeddings", maxPositions);
  }
  // Published configs carry other programs' keys, such as attn_factor, which transformers ignores.
  if (top.isOverridden("rope_scaling") || top.isOverridden("rope_parameters"))
    rope.refuseUnread("model_overrides sets it, and it would have no effect");
  return result;
}

} // namespace lfc::models
