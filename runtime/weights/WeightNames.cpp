#include "runtime/weights/WeightNames.h"

#include "runtime/options/Mxfp4.h"
#include "runtime/support/Error.h"
#include "runtime/support/Json.h"

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>

namespace fs = std::filesystem;
using nlohmann::json;

namespace lfc::runtime {
namespace {

Shape readBlockSize(const fs::path &file, const std::string &tensor) {
  json quantization = readJsonObject(file)["quantization_config"];
  json size = quantization.is_object() ? quantization["weight_block_size"] : json();
  auto isSize = [](const json &n) { return n.is_number_unsigned() && n.get<int64_t>() > 0; };
  if (!size.is_array() || size.size() != 2 || !std::ranges::all_of(size, isSize))
    throw InputError("{} is FP8, so {} needs a quantization_config whose weight_block_size is two "
                     "sizes, such as [128, 128], but has {}; restore the published file",
                     tensor, file.string(), dumpJson(size));
  return size.get<Shape>();
}

/// Some files name the scales of MODULE.weight MODULE.scale.
StoredTensors::node_type takeScales(StoredTensors &tensors, const std::string &name) {
  auto scales = tensors.extract(name + "_scale_inv");
  return scales ? std::move(scales) : tensors.extract(name.substr(0, name.rfind('.')) + ".scale");
}

/// transformers' fine-grained FP8 format has a matrix of F8_E4M3, and beside it NAME_scale_inv,
/// with a factor for each block. The blocks at the ends may be cut short. This moves each matrix's
/// scales out of `tensors`, and into the matrix. The folder's config.json gives the size of a
/// block, unless one factor is for the whole matrix. Scales for activations only serve inference.
void attachBlockScales(StoredTensors &tensors, const fs::path &folder) {
  Shape block;
  for (auto &[name, tensor] : tensors) {
    if (!tensor.isFp8())
      continue;
    auto scales = takeScales(tensors, name);
    if (!scales || tensor.shape.size() != 2)
      throw InputError("{0} in {1} is {2}, which lfc reads only as a matrix with the scales of its "
                       "blocks in {0}_scale_inv; use weights that are not quantized",
                       name, tensor.file.string(), tensor.type);
    tensors.erase(name.substr(0, name.rfind('.')) + ".activation_scale");
    if (StoredTensor &one = scales.mapped();
        one.shape.size() < 2 && elementCount(one.shape) == 1 && one.isFloat() && !one.isFp8()) {
      one.shape = {1, 1};
      tensor.block = tensor.shape;
      tensor.scales = std::make_shared<StoredTensor>(one);
      continue;
    }
    if (block.empty())
      block = readBlockSize(folder / "config.json", name);
    auto blocksAlong = [&](size_t d) {
      return tensor.shape[d] / block[d] + (tensor.shape[d] % block[d] != 0);
    };
    const StoredTensor &found = scales.mapped();
    if (Shape needed = {blocksAlong(0), blocksAlong(1)};
        found.shape != needed || !(found.isFloat() || found.isPowerOfTwo()) || found.isFp8())
      throw InputError(
          "{} in {} is {} {}, but a matrix of {} in blocks of {} needs {} in F32, F16, "
          "BF16 or F8_E8M0; check quantization_config.weight_block_size",
          scales.key(), found.file.string(), found.type, found.shape, tensor.shape, block, needed);
    tensor.block = block;
    tensor.scales = std::make_shared<StoredTensor>(found);
  }
}

/// A tensor of [..., n] in MXFP4 is NAME_blocks, U8 [..., n / 32, 16], and NAME_scales, U8 [...,
/// n / 32]. The first of a byte's two codes is in its low bits. This puts NAME in the place of the
/// two.
void joinMxfp4(StoredTensors &tensors) {
  constexpr std::string_view suffix = "_blocks";
  std::vector<std::string> names;
  for (const auto &[name, tensor] : tensors)
    if (name.ends_with(suffix) && tensor.type == "U8")
      names.push_back(name.substr(0, name.size() - suffix.size()));
  for (const std::string &name : names) {
    StoredTensor tensor = std::move(tensors.extract(name + "_blocks").mapped());
    auto scales = tensors.extract(name + "_scales");
    auto isBytes = [](const StoredTensor &each) {
      return each.type == "U8" && each.bytes == elementCount(each.shape);
    };
    Shape needed = scales ? scales.mapped().shape : Shape();
    needed.push_back(mxfp4BlockElements / 2);
    if (needed.size() < 2 || tensor.shape != needed || !isBytes(tensor) ||
        !isBytes(scales.mapped()) || tensors.contains(name))
      throw InputError(
          "{0}_blocks in {1} has shape {2}, but MXFP4 needs U8 [..., blocks, 16], with "
          "U8 [..., blocks] in {0}_scales and no {0}; restore the published file",
          name, tensor.file.string(), tensor.shape);
    tensor.shape.pop_back();
    tensor.shape.back() *= mxfp4BlockElements;
    tensor.scales = std::make_shared<StoredTensor>(scales.mapped());
    tensors.emplace(name, std::move(tensor));
  }
}

/// Another form of MXFP4 is a matrix of I8 [rows, n / 2], with F8_E8M0 [rows, n / 32] as scales.
void attachFp4Scales(StoredTensors &tensors) {
  for (auto &[name, tensor] : tensors) {
    auto scales = tensor.type == "I8" ? takeScales(tensors, name) : StoredTensors::node_type();
    if (!scales)
      continue;
    const StoredTensor &found = scales.mapped();
    if (found.shape.size() != 2 || !found.isPowerOfTwo() ||
        tensor.bytes != elementCount(tensor.shape) ||
        tensor.shape != Shape{found.shape[0], found.shape[1] * (int64_t{mxfp4BlockElements} / 2)})
      throw InputError("{} in {} is I8 {}, and its scales are {} {}, but FP4 needs an F8_E8M0 for "
                       "each 16 bytes of a row; use weights that are not quantized",
                       name, tensor.file.string(), tensor.shape, found.type, found.shape);
    tensor.type = "U8";
    tensor.shape[1] *= 2;
    tensor.scales = std::make_shared<StoredTensor>(found);
  }
}

} // namespace

std::string savedName(const schema::Model &model, std::string loaded) {
  for (const flatbuffers::String *spare : *model.spare_prefixes())
    if (loaded.starts_with(spare->string_view()))
      return loaded;
  for (const schema::Renaming *renaming : *model.renamings()) {
    std::string_view from = renaming->loaded()->string_view(),
                     to = renaming->saved()->string_view();
    // A name may be the saved one already, and that may hold the loaded one.
    bool isSaved = to.find(from) != std::string::npos && loaded.find(to) != std::string::npos;
    if (size_t at = loaded.find(from); at != std::string::npos && !isSaved)
      loaded.replace(at, from.size(), to);
  }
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
  joinMxfp4(tensors);
  attachFp4Scales(tensors);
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
    if (matrices == fused.end() || !tensor.isFloat() || tensor.isMxfp4() ||
        model.stacking() != schema::Stacking::None) {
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
