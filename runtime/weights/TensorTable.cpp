#include "runtime/weights/TensorTable.h"

#include "runtime/artifact/Objectives.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace lfc::runtime {
namespace {

using Strings = flatbuffers::Vector<flatbuffers::Offset<flatbuffers::String>>;

std::vector<std::string> copyStrings(const Strings *strings) {
  std::vector<std::string> copies;
  for (const flatbuffers::String *string : *strings)
    copies.push_back(string->str());
  return copies;
}

Shape shapeOf(const schema::Parameter &parameter) {
  return {parameter.shape()->begin(), parameter.shape()->end()};
}

TensorTable weightsIn(const schema::Artifact &artifact, const schema::Model &model, bool base) {
  TensorTable table{&artifact,
                    "model",
                    {},
                    model.base_prefix()->str(),
                    copyStrings(model.ignored_suffixes()),
                    copyStrings(model.spare_prefixes())};
  table.model = &model;
  std::map<std::string, std::pair<std::shared_ptr<const ExpertStack>, int64_t>> places;
  for (const auto &stack : expertStacks(artifact, model))
    for (int64_t place = 0; const std::string &matrix : stack->matrices)
      places[matrix] = {stack, place++};
  for (const schema::Parameter *parameter : *model.parameters()) {
    const schema::Bucket &bucket = *artifact.buckets()->Get(parameter->bucket());
    if (bucket.is_base() != base)
      continue;
    table.entries.push_back({parameter->name()->str(), shapeOf(*parameter), parameter,
                             bucket.master(), copyStrings(parameter->aliases())});
    TensorTable::Entry &entry = table.entries.back();
    entry.isBf16 = bucket.format() == schema::Format::BF16;
    if (entry.isBf16 && bucket.packed())
      entry.corrections = bucket.state()->Get(0)->offset();
    if (auto found = places.find(entry.name); found != places.end())
      std::tie(entry.stack, entry.placeInStack) = found->second;
  }
  return table;
}

/// As a checkpoint holds them, which under LoRA is a PEFT folder.
TensorTable asTrained(TensorTable table) {
  const schema::Artifact &artifact = *table.artifact;
  if (!artifact.adapter())
    return table;
  // PEFT saves the frozen matrix under an adapter on the head too.
  std::vector<std::string> frozen;
  for (TensorTable::Entry &entry : table.entries) {
    if (size_t end = entry.name.rfind(".lora_B.");
        end != std::string::npos && !entry.shape.empty() &&
        std::cmp_equal(entry.shape[0], artifact.model()->vocabulary()))
      frozen.push_back(entry.name.substr(0, end) + ".base_layer.weight");
    entry.name.insert(0, adapterPrefix);
  }
  return {.artifact = &artifact,
          .stem = "adapter_model",
          .entries = std::move(table.entries),
          .ignoredSuffixes = std::move(frozen),
          .advice = "set lora.targets as the adapter has them. If it replaces whole tensors, merge "
                    "it into its base with `lfc export`",
          .needsOneFile = true};
}

} // namespace

NamedShape TensorTable::Entry::inFiles() const {
  if (indexBound() != 0)
    return {name, shape, "I64", sizeof(int64_t)};
  return stack ? NamedShape{stack->name, stack->shape()} : NamedShape{name, shape};
}

uint64_t TensorTable::elementCount() const {
  uint64_t count = 0;
  for (const Entry &entry : entries)
    count += runtime::elementCount(entry.shape);
  return count;
}

void TensorTable::add(const SpareTensors &spare) {
  for (const SpareTensor &tensor : spare)
    entries.push_back({.name = tensor.name, .shape = tensor.shape, .spare = &tensor});
}

bool trainsPrediction(const schema::Artifact &artifact) {
  return findOutput(artifact, "mtp_loss") != nullptr;
}

bool isNewTensor(const schema::Artifact &artifact, const schema::Parameter &parameter) {
  return std::ranges::count(copyStrings(artifact.model()->new_tensors()), parameter.name()->str()) >
         0;
}

TensorTable masterWeights(const schema::Artifact &artifact) {
  return asTrained(weightsIn(artifact, *artifact.model(), /*base=*/false));
}

TensorTable referenceWeights(const schema::Artifact &artifact) {
  TensorTable table = asTrained(weightsIn(artifact, *artifact.reference(), /*base=*/true));
  table.model = artifact.model(); // which knows all the names that the files may use
  table.ignoredSuffixes = {""};
  table.sparePrefixes.clear();
  return table;
}

TensorTable teacherWeights(const schema::Artifact &artifact) {
  TensorTable table = weightsIn(artifact, *artifact.teacher(), /*base=*/true);
  table.advice = "check that the config.json of distill.teacher describes them";
  return table;
}

TensorTable modelWeights(const schema::Artifact &artifact) {
  TensorTable table = weightsIn(artifact, *artifact.model(), /*base=*/true);
  if (table.entries.empty())
    table = masterWeights(artifact);
  std::erase_if(table.entries, [&](const TensorTable::Entry &entry) {
    return isNewTensor(artifact, *entry.parameter);
  });
  return table;
}

TensorTable trainedWeights(const schema::Artifact &artifact) {
  TensorTable table = masterWeights(artifact);
  std::erase_if(table.entries, [&](const TensorTable::Entry &entry) {
    const schema::Bucket &bucket = *artifact.buckets()->Get(entry.parameter->bucket());
    return bucket.state()->size() == 0 && bucket.update() != schema::UpdateKind::Frozen &&
           bucket.update() != schema::UpdateKind::Local;
  });
  return table;
}

TensorTable optimizerState(const schema::Artifact &artifact) {
  TensorTable table{.artifact = &artifact,
                    .stem = "state",
                    .sparePrefixes = copyStrings(artifact.model()->spare_prefixes())};
  for (const schema::Parameter *parameter : *artifact.model()->parameters()) {
    const schema::Bucket &bucket = *artifact.buckets()->Get(parameter->bucket());
    for (const auto *state : *bucket.state())
      table.entries.push_back(
          {.name = parameter->name()->str() + "." + state->name()->str(),
           .shape = shapeOf(*parameter),
           .parameter = parameter,
           .shardOffset = state->offset(),
           .field = bucket.packed() ? packedFieldFor(state->name()->string_view()) : nullptr});
  }
  return table;
}

std::vector<int> shareOut(std::span<const uint64_t> sizes, int takers) {
  __uint128_t total = std::accumulate(sizes.begin(), sizes.end(), __uint128_t{0});
  std::vector<int> shares;
  __uint128_t before = 0;
  for (uint64_t size : sizes) {
    shares.push_back(static_cast<int>((before + size / 2) * takers / total));
    before += size;
  }
  return shares;
}

// Has no early exit, so that it vectorises.
bool allFinite(std::span<const float> values) {
  constexpr uint32_t exponent = 0x7F800000;
  uint32_t found = 0;
  for (float value : values)
    found |= (std::bit_cast<uint32_t>(value) & exponent) == exponent;
  return found == 0;
}

} // namespace lfc::runtime
