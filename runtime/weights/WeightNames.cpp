#include "runtime/weights/WeightNames.h"

#include "runtime/support/Error.h"
#include "runtime/support/Json.h"
#include "runtime/weights/BlockScales.h"

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>

namespace fs = std::filesystem;

namespace lfc::runtime {
namespace {

void replaceFirst(std::string &text, std::string_view from, std::string_view to) {
  if (size_t at = text.find(from); at != std::string::npos)
    text.replace(at, from.size(), to);
}

bool isFused(const StoredTensors::value_type &stored) {
  const auto &[name, tensor] = stored;
  return (name.ends_with(".experts.gate_up_proj") || name.ends_with(".experts.down_proj")) &&
         tensor.isFloat();
}

StoredTensors splitExperts(const StoredTensors &tensors, const ExpertNames &names) {
  StoredTensors split;
  auto add = [&](const std::string &name, const StoredTensor &tensor) {
    if (!split.emplace(name, tensor).second)
      throw InputError("the weights in {} hold {} twice, as published and as transformers holds "
                       "it; remove one of the two",
                       tensor.file.parent_path().string(), name);
  };
  for (const auto &stored : tensors) {
    const auto &[name, tensor] = stored;
    if (!isFused(stored)) {
      add(names.published(name), tensor);
      continue;
    }
    auto matrices = name.ends_with("down_proj") ? std::vector{ExpertNames::Down}
                                                : std::vector{ExpertNames::Gate, ExpertNames::Up};
    int64_t parts = std::ssize(matrices);
    if (tensor.shape.size() != 3 || tensor.bytes == 0 || tensor.shape[1] % parts != 0)
      throw InputError("{} in {} has shape {}, but must be [experts, outputs, inputs]; save the "
                       "model again with save_pretrained",
                       name, tensor.file.string(), tensor.shape);
    StoredTensor view = tensor;
    view.shape = {tensor.shape[1] / parts, tensor.shape[2]};
    view.bytes = tensor.bytes / (tensor.shape[0] * parts);
    for (int64_t expert = 0; expert < tensor.shape[0]; ++expert)
      for (ExpertNames::Matrix which : matrices) {
        add(names.matrix(name.substr(0, name.rfind('.')), expert, which), view);
        view.offset += view.bytes;
      }
  }
  return split;
}

} // namespace

std::vector<std::string> spellingsOf(const std::string &loaded) {
  // Published files may leave the first part off a name.
  std::vector<std::string> names = {loaded, loaded.substr(loaded.find('.') + 1)};
  for (auto [from, to] :
       {std::pair<std::string_view, const char *>("model.language_model.", "model."),
        {"model.projector.", "mlp_AR."}})
    if (loaded.starts_with(from))
      names.push_back(to + loaded.substr(from.size()));
  return names;
}

ExpertNames::ExpertNames(const fs::path &folder) {
  if (nlohmann::json type = readJsonObject(folder / "config.json")["model_type"]; type.is_string())
    family = type;
}

bool ExpertNames::isKnown() const {
  constexpr std::array others = {"qwen2_moe",   "qwen3_moe",    "deepseek_v2",
                                 "deepseek_v3", "ernie4_5_moe", "hunyuan_v1_moe"};
  return isLikeMixtral() || std::ranges::count(others, family) > 0;
}

std::string ExpertNames::published(std::string loaded) const {
  if (isLikeMixtral()) {
    replaceFirst(loaded, ".mlp.router.", ".mlp.gate.");
    replaceFirst(loaded, ".mlp.", ".block_sparse_moe.");
  }
  replaceFirst(loaded, ".gate.moe_statics.", ".moe_statics.");
  return loaded;
}

std::string ExpertNames::matrix(const std::string &module, int64_t expert, Matrix which) const {
  constexpr std::array usual = {"gate_proj", "up_proj", "down_proj"}, numbered = {"w1", "w3", "w2"};
  return fmt::format("{}.{}.{}.weight", published(module), expert,
                     (isLikeMixtral() ? numbered : usual).at(which));
}

StoredTensors listWeights(const fs::path &folder, const std::string &stem) {
  StoredTensors tensors = listSafetensors(folder, stem);
  attachBlockScales(tensors, folder);
  if (std::ranges::none_of(tensors, isFused))
    return tensors;
  ExpertNames names(folder);
  return names.isKnown() ? splitExperts(tensors, names) : tensors;
}

void checkWeightType(const std::string &name, const StoredTensor &tensor) {
  if (!tensor.isFloat())
    throw InputError("{} in {} is {}, but must be F32, F16, BF16, or F8_E4M3 with block scales; "
                     "use weights that are not quantized",
                     name, tensor.file.string(), tensor.type);
}

} // namespace lfc::runtime
