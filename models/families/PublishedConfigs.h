// Where a published config.json does not say what its weights were trained with. This header needs
// no MLIR.

#pragma once

#include <nlohmann/json.hpp>

#include <vector>

namespace lfc::models {

/// MiniMax-M2's own code rotates `rotary_dim` of a head, a key that transformers 5 does not read.
/// A config that it has saved, which has `rope_parameters`, is of a model that ran its way.
inline void correctMiniMax(nlohmann::json &config) {
  auto valueOf = [&](const char *key) { return config.value(key, nlohmann::json()); };
  nlohmann::json rotated = valueOf("rotary_dim"),
                 size = config.value("head_dim", nlohmann::json(128));
  if (rotated.is_number() && size.is_number() && size > 0 && valueOf("rope_parameters").is_null() &&
      valueOf("partial_rotary_factor").is_null())
    config["partial_rotary_factor"] = rotated.get<double>() / size.get<double>();
}

/// Gemma 1's first files say `hidden_act: gelu` and mean the tanh form. Its makers then added
/// `hidden_activation`, which wins where it is set. transformers 5 reads `hidden_act` alone.
/// `overrides` are the keys that the user set, and a `hidden_act` among them is kept.
inline nlohmann::json correctConfig(nlohmann::json config, const nlohmann::json &overrides) {
  auto valueOf = [&](const char *key) { return config.value(key, nlohmann::json()); };
  if (valueOf("model_type") == "minimax_m2")
    correctMiniMax(config);
  if (valueOf("model_type") != "gemma")
    return config;
  if (overrides.contains("hidden_act") &&
      (overrides["hidden_act"] == "gelu" || !valueOf("hidden_activation").is_null()))
    config["hidden_activation"] = overrides["hidden_act"];
  if (!valueOf("hidden_activation").is_null())
    config["hidden_act"] = valueOf("hidden_activation");
  else if (valueOf("hidden_act") == "gelu")
    config["hidden_act"] = "gelu_pytorch_tanh";
  return config;
}

/// The overrides, in lfc's own keys, that say which variant an ambiguous config is. The variants
/// of a family all have the same tensors.
inline std::vector<nlohmann::json> variantsOf(const nlohmann::json &config) {
  std::vector<nlohmann::json> variants;
  nlohmann::json family = config.value("model_type", nlohmann::json());
  if (family == "chatglm")
    for (const char *scaled : {"base", "positions"})
      variants.push_back({{"rope_ratio_scales", scaled}});
  if (family == "baichuan")
    for (bool alibi : {false, true})
      for (bool normsHead : {false, true})
        variants.push_back({{"alibi", alibi}, {"norm_head", normsHead}});
  return variants;
}

/// As the artifact's `Model.equivalent_values`, for a config before and after its correction.
inline nlohmann::json equivalentValues(const nlohmann::json &given, const nlohmann::json &config) {
  auto values = nlohmann::json::object();
  for (const nlohmann::json &variant : variantsOf(config))
    for (const auto &item : variant.items()) // a run may have begun before it had to say
      values[item.key()] = nlohmann::json::array({nullptr});
  if (config.value("model_type", nlohmann::json()) != "gemma")
    return values;
  for (const char *key : {"hidden_act", "hidden_activation"})
    values[key].push_back(given.value(key, nlohmann::json()));
  values["hidden_activation"].push_back(nullptr); // `hidden_act` then says it all
  if (config.value("hidden_act", nlohmann::json()) == "gelu_pytorch_tanh")
    values["hidden_act"].push_back("gelu");
  return values;
}

} // namespace lfc::models
