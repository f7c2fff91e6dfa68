// Where a published config.json does not say what its weights were trained with.

#pragma once

#include <nlohmann/json.hpp>

#include <array>

namespace lfc {

/// Gemma 1's first files say `hidden_act: gelu` and mean the tanh form. Its makers then added
/// `hidden_activation`, which wins where it is set. transformers 5 reads `hidden_act` alone.
inline void correctConfig(nlohmann::json &config) {
  auto valueOf = [&](const char *key) { return config.value(key, nlohmann::json()); };
  if (!config.is_object() || valueOf("model_type") != "gemma")
    return;
  if (!valueOf("hidden_activation").is_null())
    config["hidden_act"] = valueOf("hidden_activation");
  else if (valueOf("hidden_act") == "gelu")
    config["hidden_act"] = "gelu_pytorch_tanh";
}

/// Makes `correctConfig` keep a `hidden_act` that the user chose.
inline void keepChosenActivation(nlohmann::json &config, const nlohmann::json &changes) {
  if (config.value("model_type", nlohmann::json()) == "gemma" && changes.contains("hidden_act") &&
      (changes["hidden_act"] == "gelu" ||
       !config.value("hidden_activation", nlohmann::json()).is_null()))
    config["hidden_activation"] = changes["hidden_act"];
}

/// lfc's own keys, which say what variant an ambiguous config is. Adding one changes no model.
constexpr std::array<const char *, 3> familyVariantKeys = {"alibi", "norm_head",
                                                           "rope_ratio_scales"};

} // namespace lfc
