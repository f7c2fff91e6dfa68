#include "runtime/weights/WeightNames.h"

#include "runtime/support/Error.h"
#include "runtime/weights/BlockScales.h"

#include <fmt/ranges.h>

namespace fs = std::filesystem;

namespace lfc::runtime {

std::string savedName(const schema::Model &model, std::string loaded) {
  for (const schema::Renaming *renaming : *model.renamings())
    if (size_t at = loaded.find(renaming->loaded()->string_view()); at != std::string::npos)
      loaded.replace(at, renaming->loaded()->size(), renaming->saved()->string_view());
  return loaded;
}

std::map<std::string, std::vector<std::string>> fusedTensors(const schema::Model &model) {
  std::map<std::string, std::vector<std::string>> fused;
  for (const schema::Parameter *parameter : *model.parameters())
    if (parameter->fused_name())
      fused[parameter->fused_name()->str()].push_back(parameter->name()->str());
  return fused;
}

StoredTensors listWeights(const fs::path &folder, const std::string &stem) {
  StoredTensors tensors = listSafetensors(folder, stem);
  attachBlockScales(tensors, folder);
  return tensors;
}

StoredTensors asPublished(const StoredTensors &tensors, const schema::Model &model) {
  StoredTensors published;
  auto add = [&](const std::string &name, const StoredTensor &tensor) {
    if (!published.emplace(name, tensor).second)
      throw InputError("the weights in {} hold {} twice, as published and as transformers holds "
                       "it; remove one of the two",
                       tensor.file.parent_path().string(), name);
  };
  const auto fused = fusedTensors(model);
  for (const auto &[loaded, tensor] : tensors) {
    std::string name = savedName(model, loaded);
    std::string omitted = fused.contains(name) ? "" : model.base_prefix()->str();
    auto matrices = fused.find(omitted + name);
    if (matrices == fused.end() || !tensor.isFloat()) {
      add(name, tensor);
      continue;
    }
    const Shape &shape = tensor.shape;
    int64_t count = std::ssize(matrices->second);
    if (shape.size() != 3 || tensor.bytes == 0 || shape[0] * shape[1] % count != 0)
      throw InputError("{} in {} has shape {}, but must be [experts, outputs, inputs]; save the "
                       "model again with save_pretrained",
                       loaded, tensor.file.string(), shape);
    StoredTensor view = tensor;
    view.shape = {shape[0] * shape[1] / count, shape[2]};
    view.bytes /= count;
    for (const std::string &matrix : matrices->second) {
      add(matrix.substr(matrix.starts_with(omitted) ? omitted.size() : 0), view);
      view.offset += view.bytes;
    }
  }
  return published;
}

void checkWeightType(const std::string &name, const StoredTensor &tensor) {
  if (!tensor.isFloat())
    throw InputError("{} in {} is {}, but must be F32, F16, BF16, or F8_E4M3 with block scales; "
                     "use weights that are not quantized",
                     name, tensor.file.string(), tensor.type);
}

} // namespace lfc::runtime
