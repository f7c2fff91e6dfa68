#include "tools/lib/export/StoredModel.h"

#include "runtime/support/Error.h"
#include "runtime/support/Json.h"
#include "runtime/weights/FilePlan.h"
#include "runtime/weights/Narrowing.h"
#include "runtime/weights/Placement.h"
#include "runtime/weights/WeightNames.h"
#include "tools/lib/compiler/ModelConfig.h"
#include "tools/lib/export/MergeAdapter.h"

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <bit>

namespace lfc::exporter {
using namespace runtime;
namespace {

/// A router compares sums with its correction bias, which rounding would reorder.
bool staysF32(const std::string &name) {
  return name.ends_with("correction_bias") || name.ends_with(".ffn.gate.bias");
}

/// Tables of indices, and the masks and positions that older checkpoints hold beside their weights.
bool isBuffer(const std::string &name, const StoredTensor &tensor) {
  return tensor.type == "BOOL" || tensor.type == "I64" || name.ends_with(".tid2eid") ||
         name.ends_with("_ids") || (name.ends_with(".bias") && tensor.shape.size() == 4);
}

bool holdsFusedExperts(const StoredTensors::value_type &stored) {
  return stored.first.find(".experts.") != std::string::npos && stored.second.shape.size() == 3;
}

NamedShape headerOf(const std::string &name, const StoredTensor &tensor, const std::string &type) {
  uint64_t count = elementCount(tensor.shape);
  if (!tensor.isFloat())
    return {name, tensor.shape, tensor.type, count == 0 ? 1 : tensor.bytes / count};
  if (type == "f32" || staysF32(name))
    return {name, tensor.shape};
  return {name, tensor.shape, type == "bf16" ? "BF16" : "F16", sizeof(uint16_t)};
}

/// Rounds to the nearest, and ties to even. What is too large becomes infinite.
uint16_t roundToF16(float value) { return std::bit_cast<uint16_t>(static_cast<_Float16>(value)); }

void writeValues(OutputFile &file, const NamedShape &header, std::span<const float> values) {
  if (!allFinite(values))
    throw InputError("{} holds an infinity or a NaN; use undamaged weights", header.name);
  if (header.type == "F32")
    return file.write(std::as_bytes(values));
  std::vector<uint16_t> narrow(values.size());
  std::ranges::transform(values, narrow.begin(), header.type == "F16" ? roundToF16 : roundToBf16);
  if (header.type == "F16" &&
      std::ranges::any_of(narrow, [](uint16_t bits) { return (bits & 0x7C00) == 0x7C00; }))
    throw InputError("{} has a value of {}, and f16 ends at 65504; use --dtype bf16", header.name,
                     largestMagnitude(values));
  file.write(std::as_bytes(std::span(narrow)));
}

void writeTensor(OutputFile &file, const NamedShape &header, const MergedTensor &tensor) {
  const StoredTensor &stored = tensor.stored;
  if (stored.isFloat())
    return readMerged(tensor, [&](auto values) { writeValues(file, header, values); });
  InputFile source(stored.file);
  forEachPiece({0, stored.bytes}, defaultPieceElements, [&](Extent piece) {
    std::vector<std::byte> bytes(piece.size());
    source.read(stored.offset + piece.begin, bytes);
    file.write(bytes);
  });
}

uint64_t bytesOf(const NamedShape &header) {
  return elementCount(header.shape) * header.elementBytes;
}

/// The set of tensors `stem` in a folder; given a model's `names`, with its experts as published.
/// Throws InputError if it is quantized in a way that lfc does not decode.
MergedTensors listForExport(const fs::path &folder, const std::string &stem,
                            CompiledNames *names = nullptr) {
  if (!hasSafetensors(folder, stem))
    throw InputError("{} has no {}.safetensors, whole or in shards, so there is nothing to export",
                     folder.string(), stem);
  StoredTensors stored = listWeights(folder, stem);
  if (names && std::ranges::any_of(stored, holdsFusedExperts) && names->model())
    stored = asPublished(stored, *names->model());
  MergedTensors tensors;
  for (const auto &[name, tensor] : stored) {
    if (!isBuffer(name, tensor))
      checkWeightType(name, tensor);
    tensors[name] = {tensor};
  }
  return tensors;
}

/// Lets `change` see each stack as its matrices, and then stacks those as lfc writes them.
void withMatrices(MergedTensors &tensors, CompiledNames &names,
                  const std::function<void()> &change) {
  MergedTensors stacks;
  for (const auto &stack : names.stacks()) {
    std::optional<std::string> name = findName(tensors, stack->name);
    if (!name)
      continue;
    StoredTensor stored = tensors.extract(*name).mapped().stored;
    if (stored.shape != stack->shapeFor(stored))
      throw InputError("{} in {} has shape {}, but the model needs {}; check config.json", *name,
                       stored.file.string(), stored.shape, stack->shapeFor(stored));
    for (int64_t index = 0; const std::string &matrix : stack->matrices)
      tensors[matrix] = {stack->matrixOf(stored, index++)};
    stored.shape = stack->shape();
    stacks[*name] = {.stored = stored, .stack = stack};
  }
  change();
  for (auto &[name, whole] : stacks)
    for (const std::string &matrix : whole.stack->matrices)
      whole.matrices.push_back(std::move(tensors.extract(matrix).mapped()));
  tensors.merge(stacks);
}

/// The type that loses nothing: bf16 or f16 where all weights are stored so and stay as they are,
/// and else f32.
std::string exactType(const MergedTensors &tensors) {
  auto allStay = [&](std::string_view type) {
    return std::ranges::all_of(tensors, [&](const auto &each) {
      const auto &[name, tensor] = each;
      return !tensor.stored.isFloat() || staysF32(name) ||
             ((tensor.stored.isMxfp4() ? "BF16" : tensor.stored.type) == type &&
              !tensor.isChanged());
    });
  };
  return allStay("BF16") ? "bf16" : allStay("F16") ? "f16" : "f32";
}

/// Returns the type that `wanted` came to.
std::string writeTensors(const MergedTensors &tensors, const std::string &stem,
                         const std::string &wanted, const fs::path &to) {
  std::string type = wanted == "auto" ? exactType(tensors) : wanted;
  // PEFT reads no shards.
  uint64_t limit = stem == "model" ? SaveLimits().fileBytes : UINT64_MAX, filled = 0, total = 0;
  std::vector<std::vector<NamedShape>> files(1);
  for (const auto &[name, tensor] : tensors) {
    NamedShape header = headerOf(name, tensor.stored, type);
    if (filled > 0 && filled + bytesOf(header) > limit)
      files.emplace_back(), filled = 0;
    files.back().push_back(header);
    filled += bytesOf(header);
    total += bytesOf(header);
  }
  std::map<std::string, std::string> homes;
  for (size_t number = 0; number < files.size(); ++number) {
    // The widest first, so that each is aligned.
    std::ranges::sort(files[number], [](const NamedShape &a, const NamedShape &b) {
      return std::tie(b.elementBytes, a.name) < std::tie(a.elementBytes, b.name);
    });
    std::string name = safetensorsName(stem, number, files.size());
    OutputFile file(to / name);
    file.write(safetensorsHeader(files[number]));
    for (const NamedShape &header : files[number]) {
      writeTensor(file, header, tensors.at(header.name));
      homes[header.name] = name;
    }
    file.sync();
  }
  if (files.size() > 1)
    writeSafetensorsIndex(to, stem, homes, total);
  return type;
}

std::string changeConfig(const std::string &text, const ConfigChanges &changes) {
  json config = parseJson(text, "config.json");
  auto change = [&](json &part) {
    if (changes.untiesHead)
      part["tie_word_embeddings"] = false;
    if (changes.vocabulary)
      part["vocab_size"] = *changes.vocabulary;
    if (changes.vocabulary && part.contains("padded_vocab_size"))
      part["padded_vocab_size"] = *changes.vocabulary;
  };
  change(config);
  if (config.contains("text_config") && config["text_config"].is_object())
    change(config["text_config"]);
  return dumpJson(config);
}

} // namespace

std::string writeWholeModel(const StoredModel &model, const std::string &type, const fs::path &to) {
  CompiledNames names(model);
  MergedTensors tensors = listForExport(model.folder, "model", &names);
  std::string config = model.config();
  auto isMxfp4 = [](const auto &each) { return each.second.stored.isMxfp4(); };
  if (model.adapterFolder || std::ranges::any_of(tensors, isMxfp4))
    withMatrices(tensors, names, [&] {
      if (model.adapterFolder)
        config = changeConfig(config, mergeAdapter(tensors, model, names));
    });
  for (const auto &[name, tensor] : tensors)
    if (tensor.stored.isMxfp4() && !tensor.stack && tensor.stored.shape.size() != 2)
      throw InputError("{} in {} is MXFP4, which lfc exports only as the experts of a model that "
                       "it trains; use weights that are not quantized",
                       name, tensor.stored.file.string());
  std::string written = writeTensors(tensors, "model", type, to);
  const char *name = written == "bf16" ? "bfloat16" : written == "f16" ? "float16" : "float32";
  writeFile(to / "config.json",
            configForType(model.gainsScores() ? configForReward(config) : config, name));
  return written;
}

std::string writeAdapter(const fs::path &adapter, const std::string &base, const std::string &type,
                         const fs::path &to) {
  json config = readJsonObject(adapter / adapterConfigFile);
  config["base_model_name_or_path"] = base;
  writeFile(to / adapterConfigFile, dumpJson(config, 2) + "\n");
  if (isFile(adapter / adapterBaseFile))
    writeFile(to / adapterBaseFile, readFile(adapter / adapterBaseFile));
  return writeTensors(listForExport(adapter, "adapter_model"), "adapter_model", type, to);
}

std::string StoredModel::config() const {
  return correctedConfig(readModelConfig(folder, adapter.overrides), adapter.overrides);
}

bool StoredModel::hasClassifierBase() const {
  json names = readJsonObject(folder / "config.json")["architectures"];
  return std::ranges::any_of(names, [](const json &name) {
    return name.is_string() && name.get<std::string>().ends_with("ForSequenceClassification");
  });
}

} // namespace lfc::exporter
