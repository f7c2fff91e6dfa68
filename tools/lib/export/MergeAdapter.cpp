#include "tools/lib/export/MergeAdapter.h"

#include "runtime/weights/TensorTable.h"
#include "runtime/weights/WeightNames.h"
#include "tools/lib/export/PeftConfig.h"

#include <fmt/ranges.h>

namespace lfc::exporter {
using namespace runtime;
namespace {

std::vector<float> valuesOf(const StoredTensor &tensor) {
  std::vector<float> values(elementCount(tensor.shape));
  TensorReader(tensor).read(0, values);
  return values;
}

bool removePart(std::string &name, std::string_view part) {
  size_t size = name.size();
  for (size_t at = name.find(part); at != std::string::npos; at = name.find(part))
    name.erase(at, part.size());
  return name.size() < size;
}

/// A tensor of the adapter's file.
struct Part {
  /// In the order in which they take effect. PEFT saves a frozen `Copy` of a table that was
  /// resized, and may save a `Whole` tensor both under its own name and in its wrapper.
  enum class Kind : uint8_t { Copy, Rows, Whole, Wrapped, Pair };

  Kind kind;
  std::string stored; ///< its name in the file
  std::string module, leaf;
  StoredTensor tensor, second; ///< A and B of a pair

  std::string name() const { return module + "." + leaf; }
};

class Merger {
public:
  Merger(MergedTensors &tensors, const StoredModel &model, CompiledNames &names)
      : tensors(tensors), folder(*model.adapterFolder), adapter(folder, model.adapter),
        names(names), gainsScores(model.gainsScores()),
        embedding(findAnyName(tensors, embeddingNames).value_or("")),
        head(findAnyName(tensors, headNames).value_or(headNames[0])),
        isTied(!gainsScores && !embedding.empty() &&
               (!tensors.contains(head) ||
                readJsonObject(model.folder / "config.json")["tie_word_embeddings"] == true)) {}

  ConfigChanges run() {
    for (const std::string &name : names.quantized())
      if (auto found = tensors.find(locate(name)); found != tensors.end())
        found->second.roundsToNf4 = true;
    if (gainsScores) {
      tensors.erase(head);
      tensors.erase("lm_head.bias");
    }
    std::optional<int64_t> before = rowsOf(embedding);
    std::vector<Part> parts = listParts();
    // A tied head follows the embedding as it was resized, and its trained tokens.
    auto isShared = [&](const Part &part) {
      return part.kind <= Part::Kind::Rows && locate(part.name()) == embedding;
    };
    for (const Part &part : parts)
      if (isShared(part))
        apply(part);
    std::erase_if(parts, isShared);
    ConfigChanges changes{.untiesHead = isTied && unties(parts)};
    if (changes.untiesHead)
      tensors[head] = tensors.at(embedding);
    for (const Part &part : parts)
      apply(part);
    if (isTied && !changes.untiesHead && tensors.contains(head))
      tensors[head] = tensors.at(embedding);
    if (rowsOf(embedding) != before)
      changes.vocabulary = rowsOf(embedding);
    checkTables(before);
    return changes;
  }

private:
  void require(bool holds, const std::string &stored, std::string_view objection) const {
    if (!holds)
      throw InputError(
          "{} in {} {}; check that the adapter is for this base, or merge it with PEFT", stored,
          folder.string(), objection);
  }

  std::string published(const std::string &loaded) const {
    return names.model() ? savedName(*names.model(), loaded) : loaded;
  }

  /// Its name in the base, or else as it is.
  std::string locate(const std::string &loaded) const {
    if (std::optional<std::string> name = findName(tensors, loaded))
      return *name;
    const std::string wanted = published(loaded);
    if (std::optional<std::string> name = findName(tensors, wanted))
      return *name;
    // The base's files may not have the published names either.
    if (storedNames.empty())
      for (const auto &each : tensors)
        storedNames[published(each.first)] = each.first;
    std::optional<std::string> name = findName(storedNames, wanted);
    return name ? storedNames.at(*name) : loaded;
  }

  std::optional<int64_t> rowsOf(const std::string &name) const {
    auto found = tensors.find(name);
    if (found == tensors.end() || found->second.stored.shape.empty())
      return std::nullopt;
    return found->second.stored.shape[0];
  }

  std::vector<Part> listParts() const {
    constexpr std::array<std::array<std::string_view, 2>, 2> halves = {
        {{".lora_A.weight", ".lora_B.weight"}, {".lora_embedding_A", ".lora_embedding_B"}}};
    const StoredTensors all = listSafetensors(folder, "adapter_model");
    std::vector<Part> parts;
    for (const auto &[stored, tensor] : all) {
      require(tensor.isFloat() && !tensor.isFp8(), stored, "is no F32, F16 or BF16 tensor");
      std::string name =
          stored.substr(stored.starts_with(adapterPrefix) ? adapterPrefix.size() : 0);
      Part part{Part::Kind::Copy, stored, "", "weight", tensor};
      bool isFrozen = removePart(name, ".base_layer");
      isFrozen |= removePart(name, ".original_module");
      bool isSecond = false;
      for (auto [first, second] : halves)
        if (name.ends_with(first) || name.ends_with(second)) {
          isSecond = name.ends_with(second);
          auto other = all.find(stored.substr(0, stored.size() - first.size()) +
                                std::string(isSecond ? first : second));
          require(other != all.end(), stored, "lacks its other half");
          part.kind = Part::Kind::Pair;
          part.second = other->second;
          name.replace(name.size() - first.size(), first.size(), ".weight");
        }
      if (removePart(name, tokenRowsSuffix)) {
        part.kind = Part::Kind::Rows;
        name += ".weight";
      }
      removePart(name, ".token_adapter");
      if (removePart(name, ".modules_to_save"))
        part.kind = Part::Kind::Wrapped;
      part.module = name.substr(0, name.rfind('.'));
      part.leaf = name.substr(name.rfind('.') + 1);
      if (part.kind == Part::Kind::Copy && !isFrozen && adapter.savesWhole(part.module))
        part.kind = Part::Kind::Whole;
      if (!isSecond)
        parts.push_back(std::move(part));
    }
    std::ranges::sort(parts, {}, [](const Part &part) { return std::tie(part.kind, part.stored); });
    return parts;
  }

  bool unties(const std::vector<Part> &parts) const {
    return std::ranges::any_of(parts, [&](const Part &part) {
      std::string name = locate(part.name());
      return name == head || (name == embedding && !adapter.keepsTie);
    });
  }

  void apply(const Part &part) {
    if (part.kind == Part::Kind::Rows)
      replaceRows(part);
    else if (part.kind != Part::Kind::Pair)
      replaceWhole(part);
    else if (part.module.ends_with(".experts"))
      adaptExperts(part);
    else
      adaptMatrix(part);
  }

  MergedTensor &matrixFor(const Part &part, const std::string &name) {
    auto found = tensors.find(locate(name));
    require(found != tensors.end() && found->second.stored.isFloat() &&
                found->second.stored.shape.size() == 2,
            part.stored, "adapts a weight that the base does not have");
    return found->second;
  }

  void replaceWhole(const Part &part) {
    const Shape &shape = part.tensor.shape;
    std::string name = locate(part.name());
    if (gainsScores && name == "score.weight") {
      if (shape.size() != 2 || shape[0] != 1)
        throw InputError("{} in {} has shape {}, but a reward model has one label; merge this "
                         "adapter with PEFT",
                         part.stored, folder.string(), shape);
      tensors[name] = {part.tensor};
      return;
    }
    require(tensors.contains(name), part.stored, "has no place in the base");
    MergedTensor &weight = tensors.at(name);
    Shape fitting = weight.stored.shape;
    if ((name == embedding || name == head || name == "lm_head.bias") && !shape.empty() &&
        !fitting.empty())
      fitting[0] = shape[0];
    require(shape == fitting, part.stored,
            fmt::format("has shape {}, but the base's has {}", shape, weight.stored.shape));
    weight.stored = part.tensor;
    if (part.kind != Part::Kind::Copy)
      weight = {part.tensor};
  }

  void replaceRows(const Part &part) {
    MergedTensor &table = matrixFor(part, part.name());
    const Shape &shape = table.stored.shape;
    std::vector<int64_t> ids = adapter.tokensOf(part.module);
    require(part.tensor.shape == Shape{std::ssize(ids), shape[1]} &&
                std::ranges::all_of(ids, [&](int64_t id) { return id < shape[0]; }),
            part.stored,
            fmt::format("has shape {}, which does not fit tokens {} of a table of {}",
                        part.tensor.shape, ids, shape));
    TensorReader reader(part.tensor);
    table.newRows.clear();
    for (size_t index = 0; index < ids.size(); ++index) {
      std::vector<float> &row = table.newRows[ids[index]];
      row.resize(shape[1]);
      reader.read(index * row.size(), row);
    }
  }

  /// The shape of each of the `count` matrices that a pair stands for.
  Shape shapeOf(const Part &pair, int64_t count, bool isTransposed) const {
    const Shape &a = pair.tensor.shape, &b = pair.second.shape;
    require(a.size() == 2 && b.size() == 2 && a[0] == b[1] && a[0] > 0 && a[0] % count == 0,
            pair.stored, fmt::format("has shape {}, but its other half has {}", a, b));
    return isTransposed ? Shape{a[1], b[0]} : Shape{b[0], a[1]};
  }

  LowRankChange changeOf(const Part &pair, const std::string &key, int64_t count,
                         bool isTransposed) const {
    int64_t rank = pair.tensor.shape[0] / count;
    return {.a = std::make_shared<std::vector<float>>(valuesOf(pair.tensor)),
            .b = std::make_shared<std::vector<float>>(valuesOf(pair.second)),
            .rank = static_cast<uint64_t>(rank),
            .scale = adapter.scaleOf(key, rank),
            .isTransposed = isTransposed,
            .experts = static_cast<uint64_t>(count)};
  }

  void adaptMatrix(const Part &pair) {
    MergedTensor &weight = matrixFor(pair, pair.name());
    // PEFT's `fan_in_fan_out` is for GPT-2's Conv1D modules alone, and not for its head or experts.
    bool isTransposed = pair.stored.ends_with("embedding_A") ||
                        (adapter.inputMajor && pair.module.find(".c_") != std::string::npos);
    require(shapeOf(pair, 1, isTransposed) == weight.stored.shape, pair.stored,
            fmt::format("does not fit a weight of {}", weight.stored.shape));
    weight.change = changeOf(
        pair, adapter.targetsParameter(pair.name()) ? pair.name() : pair.module, 1, isTransposed);
  }

  /// The names of a layer's two pairs say only which wraps which, so their shapes tell them apart.
  void adaptExperts(const Part &pair) {
    if (fused.empty() && names.model())
      fused = fusedTensors(*names.model());
    const std::vector<std::string> &down = fused[published(pair.module + ".down_proj")];
    require(!down.empty(), pair.stored, "adapts a weight that the base does not have");
    require(names.model()->stacking() <= schema::Stacking::OutputMajor, pair.stored,
            "adapts experts that are stored input-major, which lfc does not merge");
    int64_t count = std::ssize(down);
    Shape shape = shapeOf(pair, count, adapter.transposesExperts);
    std::string key =
        pair.module +
        (shape == matrixFor(pair, down[0]).stored.shape ? ".down_proj" : ".gate_up_proj");
    LowRankChange change = changeOf(pair, key, count, adapter.transposesExperts);
    const std::vector<std::string> &matrices = fused[published(key)];
    int64_t perExpert = std::ssize(matrices) / count;
    for (int64_t index = 0; index < std::ssize(matrices); ++index) {
      MergedTensor &weight = matrixFor(pair, matrices[index]);
      const Shape &own = weight.stored.shape;
      require(shape == Shape{own[0] * perExpert, own[1]} && !weight.change, pair.stored,
              fmt::format("does not fit {} experts of {}", count, own));
      change.expert = index / perExpert;
      change.firstRow = index % perExpert * own[0];
      weight.change = change;
    }
  }

  void checkTables(std::optional<int64_t> before) const {
    std::optional<int64_t> tokens = rowsOf(embedding);
    for (const std::string &name : {head, std::string("lm_head.bias")})
      if (std::optional<int64_t> rows = rowsOf(name); tokens && rows && rows != tokens)
        throw InputError("with {}, the embedding has {} rows and {} has {}, where the base has {}; "
                         "name the resized base that it was trained on with --base MODEL",
                         folder.string(), *tokens, name, *rows, before.value_or(0));
  }

  MergedTensors &tensors;
  const fs::path &folder;
  const PeftConfig adapter;
  CompiledNames &names;
  std::map<std::string, std::vector<std::string>> fused;
  mutable std::map<std::string, std::string> storedNames; ///< by their published ones
  const bool gainsScores;
  const std::string embedding, head;
  const bool isTied;
};

} // namespace

ConfigChanges mergeAdapter(MergedTensors &tensors, const StoredModel &model, CompiledNames &names) {
  return Merger(tensors, model, names).run();
}

} // namespace lfc::exporter
