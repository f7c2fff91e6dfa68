#include "runtime/weights/Weights.h"

#include "runtime/support/Error.h"
#include "runtime/support/Hash.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <optional>

namespace fs = std::filesystem;

namespace lfc::runtime {
namespace {

using Strings = flatbuffers::Vector<flatbuffers::Offset<flatbuffers::String>>;

std::vector<std::string> copyStrings(const Strings *strings) {
  std::vector<std::string> copies;
  if (strings)
    for (const flatbuffers::String *string : *strings)
      copies.push_back(string->str());
  return copies;
}

Shape shapeOf(const schema::Parameter &parameter) {
  return {parameter.shape()->begin(), parameter.shape()->end()};
}

/// Has no early exit, so that it vectorises.
bool allFinite(std::span<const float> values) {
  constexpr uint32_t exponent = 0x7F800000;
  uint32_t found = 0;
  for (float value : values)
    found |= (std::bit_cast<uint32_t>(value) & exponent) == exponent;
  return found == 0;
}

std::string firstFew(const std::vector<std::string> &names) {
  size_t shown = std::min<size_t>(names.size(), 3);
  std::string text = fmt::format("{}", fmt::join(std::span(names).first(shown), ", "));
  return shown == names.size() ? text : fmt::format("{} and {} more", text, names.size() - shown);
}

/// Moves what `stored` has of `entry`, under any of its names, into the result.
StoredTensors takeCopies(StoredTensors &stored, const TensorTable::Entry &entry,
                         const std::string &optionalPrefix) {
  std::vector<std::string> names = entry.aliases;
  names.push_back(entry.name);
  StoredTensors copies;
  for (const std::string &name : names) {
    auto found = stored.find(name);
    if (found == stored.end() && name.starts_with(optionalPrefix))
      found = stored.find(name.substr(optionalPrefix.size()));
    if (found != stored.end())
      copies.insert(stored.extract(found));
  }
  for (const auto &[name, tensor] : copies) {
    if (tensor.shape != entry.shape)
      throw InputError("{} in {} has shape {}, but the model's config needs {}; check config.json "
                       "and model_overrides",
                       name, tensor.file.string(), tensor.shape, entry.shape);
    if (!tensor.isFloat())
      throw InputError("{} in {} is {}, but must be F32, F16 or BF16; use weights that are not "
                       "quantized",
                       name, tensor.file.string(), tensor.type);
  }
  return copies;
}

} // namespace

uint64_t TensorTable::elementCount() const {
  uint64_t count = 0;
  for (const Entry &entry : entries)
    count += runtime::elementCount(entry.shape);
  return count;
}

TensorTable masterWeights(const schema::Artifact &artifact) {
  const schema::Model &model = *artifact.model();
  TensorTable table{"model", {}, model.base_prefix()->str(), copyStrings(model.ignored_suffixes())};
  for (const schema::Parameter *parameter : *model.parameters())
    table.entries.push_back({parameter->name()->str(), shapeOf(*parameter),
                             artifact.buckets()->Get(parameter->bucket())->master() +
                                 parameter->offset() * sizeof(float),
                             copyStrings(parameter->aliases())});
  return table;
}

TensorTable optimizerState(const schema::Artifact &artifact) {
  const schema::Model &model = *artifact.model();
  TensorTable table{"state"};
  for (const schema::Parameter *parameter : *model.parameters())
    for (const schema::OptimizerState *state :
         *artifact.buckets()->Get(parameter->bucket())->state())
      table.entries.push_back({parameter->name()->str() + "." + state->name()->str(),
                               shapeOf(*parameter),
                               state->offset() + parameter->offset() * sizeof(float)});
  return table;
}

TensorFiles::TensorFiles(const fs::path &folder, const TensorTable &table) {
  StoredTensors stored = listSafetensors(folder, table.stem);
  std::vector<std::string> missing;
  for (const TensorTable::Entry &entry : table.entries) {
    matches.push_back({entry, takeCopies(stored, entry, table.optionalPrefix)});
    if (matches.back().copies.empty())
      missing.push_back(entry.name);
  }
  if (!missing.empty())
    throw InputError("the weights in {} lack {}; check that config.json and model_overrides "
                     "describe them",
                     folder.string(), firstFew(missing));

  std::vector<std::string> unexpected;
  for (const auto &item : stored)
    if (std::ranges::none_of(table.ignoredSuffixes, [&](const std::string &suffix) {
          return item.first.ends_with(suffix);
        }))
      unexpected.push_back(item.first);
  if (!unexpected.empty())
    throw InputError("the weights in {} hold {}, which the model has no place for; check that "
                     "config.json and model_overrides describe them",
                     folder.string(), firstFew(unexpected));
}

uint64_t TensorFiles::read(Device *device) const {
  uint64_t fingerprint = 0;
  for (const Match &match : matches) {
    std::optional<uint64_t> firstHash;
    for (const auto &[name, tensor] : match.copies) {
      Hasher hasher(hashText(match.entry.name));
      readTensor(tensor, [&](uint64_t first, std::span<const float> values) {
        if (!allFinite(values))
          throw InputError("{} in {} holds an infinity or a NaN; use undamaged weights", name,
                           tensor.file.string());
        hasher.add(std::as_bytes(values));
        if (device && !firstHash)
          device->upload(match.entry.offset + first * sizeof(float), std::as_bytes(values));
      });
      if (firstHash && firstHash != hasher.value())
        throw InputError("{} and {} differ in {}, but the config ties them; set "
                         "model_overrides.tie_word_embeddings=false",
                         match.copies.begin()->first, name, tensor.file.string());
      firstHash = hasher.value();
    }
    fingerprint += *firstHash;
  }
  return fingerprint;
}

uint64_t saveTensors(const fs::path &folder, const TensorTable &table, Device &device) {
  std::vector<NamedShape> tensors;
  tensors.reserve(table.entries.size());
  for (const TensorTable::Entry &entry : table.entries)
    tensors.push_back({entry.name, entry.shape});

  uint64_t fingerprint = 0;
  std::optional<Hasher> hasher;
  auto download = [&](size_t index, uint64_t first, std::span<float> values) {
    const TensorTable::Entry &entry = table.entries[index];
    device.download(entry.offset + first * sizeof(float), std::as_writable_bytes(values));
    if (!allFinite(values))
      throw RunError("{} has overflowed, so no checkpoint was saved; lower optimizer.lr",
                     entry.name);
    if (first == 0)
      hasher.emplace(hashText(entry.name));
    hasher->add(std::as_bytes(values));
    if (first + values.size() == elementCount(entry.shape))
      fingerprint += hasher->value();
  };
  writeSafetensors(folder, table.stem, tensors, download);
  return fingerprint;
}

} // namespace lfc::runtime
