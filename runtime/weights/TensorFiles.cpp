#include "runtime/weights/TensorFiles.h"

#include "runtime/artifact/Tables.h"
#include "runtime/options/Mxfp4.h"
#include "runtime/options/Nf4.h"
#include "runtime/ranks/Agreement.h"
#include "runtime/support/Error.h"
#include "runtime/support/Hash.h"
#include "runtime/weights/Narrowing.h"
#include "runtime/weights/ShardAccess.h"
#include "runtime/weights/WeightNames.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

namespace fs = std::filesystem;

namespace lfc::runtime {
namespace {

/// Spare tensors have a keeper for each of these, up to one a rank.
constexpr uint64_t keeperElements = 1 << 28;

std::string firstFew(const std::vector<std::string> &names) {
  size_t shown = std::min<size_t>(names.size(), 3);
  std::string text = fmt::format("{}", fmt::join(std::span(names).first(shown), ", "));
  return shown == names.size() ? text : fmt::format("{} and {} more", text, names.size() - shown);
}

bool isIgnored(const std::string &name, const TensorTable &table) {
  return std::ranges::any_of(table.ignoredSuffixes,
                             [&](const std::string &suffix) { return name.ends_with(suffix); });
}

void checkIndices(const StoredTensors::value_type &stored, std::span<const float> values,
                  uint64_t bound) {
  for (float value : values)
    if (value < 0 || value >= static_cast<float>(bound) || value != std::floor(value))
      throw InputError("{} in {} holds {}, but needs whole numbers from 0 to {}; check that "
                       "config.json and model_overrides describe it",
                       stored.first, stored.second.file.string(), value, bound - 1);
}

/// Moves what `stored` has of `entry`, under any of its names, into the result.
StoredTensors takeCopies(StoredTensors &stored, const TensorTable::Entry &entry,
                         const TensorTable &table) {
  const std::string &optionalPrefix = table.optionalPrefix;
  std::vector<std::string> names = entry.aliases;
  names.push_back(entry.inFiles().name);
  StoredTensors copies;
  for (const std::string &name : names) {
    auto found = stored.find(name);
    if (found == stored.end() && name.starts_with(optionalPrefix))
      found = stored.find(name.substr(optionalPrefix.size()));
    if (found != stored.end())
      copies.insert(stored.extract(found));
  }
  for (const auto &[name, tensor] : copies) {
    if (entry.indexBound() == 0 || !tensor.isInteger())
      checkWeightType(name, tensor);
    if (!tensor.isMxfp4() && entry.parameter &&
        table.artifact->buckets()->Get(entry.parameter->bucket())->format() ==
            schema::Format::MXFP4)
      throw InputError("{} in {} is {}, but the config says MXFP4; set "
                       "model_overrides.quantization_config=null",
                       name, tensor.file.string(), tensor.type);
    if (Shape needed = entry.stack ? entry.stack->shapeFor(tensor) : entry.shape;
        tensor.shape != needed)
      throw InputError("{} in {} has shape {}, but the model needs {}; {}", name,
                       tensor.file.string(), tensor.shape, needed, table.advice);
  }
  return copies;
}

/// Moves each entry's copies out of `stored`.
std::vector<StoredTensors> takeEntries(const fs::path &folder, StoredTensors &stored,
                                       const TensorTable &table) {
  std::vector<StoredTensors> copies;
  std::vector<std::string> missing;
  for (const TensorTable::Entry &entry : table.entries) {
    copies.push_back(entry.beginsTensor() ? takeCopies(stored, entry, table) : copies.back());
    if (copies.back().empty() && entry.beginsTensor())
      missing.push_back(entry.inFiles().name);
  }
  if (!missing.empty())
    throw InputError("the weights in {} lack {}; {}{}", folder.string(), firstFew(missing),
                     table.advice,
                     trainsPrediction(*table.artifact)
                         ? ". If they have no layer for multi-token prediction, set moe.mtp_loss=0"
                         : "");
  return copies;
}

/// The spare ones among the tensors that no entry took, by their full names.
StoredTensors findSpare(const fs::path &folder, const StoredTensors &rest,
                        const TensorTable &table) {
  auto isSpare = [&](const std::string &name) {
    return std::ranges::any_of(table.sparePrefixes,
                               [&](const std::string &prefix) { return name.starts_with(prefix); });
  };
  StoredTensors spare;
  std::vector<std::string> unexpected;
  for (const auto &[name, tensor] : rest) {
    std::string full = isSpare(name) ? name : table.optionalPrefix + name;
    if (isSpare(full) && elementCount(tensor.shape) > 0 && spare.emplace(full, tensor).second)
      checkWeightType(name, tensor);
    else if (!isIgnored(name, table))
      unexpected.push_back(name);
  }
  if (!unexpected.empty())
    throw InputError("the weights in {} hold {}, which the model has no place for; {}",
                     folder.string(), firstFew(unexpected), table.advice);
  return spare;
}

} // namespace

TensorFiles::TensorFiles(const fs::path &folder, TensorTable tensors, Job &job,
                         uint64_t pieceElements)
    : table(std::move(tensors)), job(job), pieceElements(pieceElements) {
  std::string listing = askFirstRank(job, [&] {
    StoredTensors stored = listWeights(folder, table.stem);
    return packListing(table.stem == "model" ? asPublished(stored, *table.model) : stored);
  });
  together(job, [&] {
    StoredTensors stored = unpackListing(listing, folder);
    copies = takeEntries(folder, stored, table);
    spare = findSpare(folder, stored, table);
  });
}

uint64_t TensorFiles::read(Device *device, SpareTensors *kept) const {
  uint64_t fingerprint = 0;
  together(job, [&] {
    std::vector<uint64_t> sizes(copies.size());
    for (size_t index = 0; index < copies.size(); ++index)
      sizes[index] = copies[index].size() * elementCount(table.entries[index].shape);
    std::vector<int> checkers = shareOut(sizes, job.size());
    for (size_t index = 0; index < copies.size(); ++index) {
      const TensorTable::Entry &entry = table.entries[index];
      bool checks = checkers[index] == job.rank() && entry.beginsTensor();
      // Four bits need whole blocks, which a rank's stretches of a piece are not.
      bool loadsAsItChecks = checks && !entry.stack && !hasFourBits(bucketOf(entry));
      if (checks)
        fingerprint += check(index, loadsAsItChecks ? device : nullptr);
      if (device && !loadsAsItChecks)
        load(index, *device);
    }
    fingerprint += readSpare(kept);
  });
  return sumOver(job, fingerprint);
}

StoredTensor TensorFiles::storedOf(size_t index) const {
  const TensorTable::Entry &entry = table.entries[index];
  const StoredTensor &stored = copies[index].begin()->second;
  return entry.stack ? entry.stack->matrixOf(stored, entry.placeInStack) : stored;
}

const schema::Bucket &TensorFiles::bucketOf(const TensorTable::Entry &entry) const {
  return *table.artifact->buckets()->Get(entry.parameter->bucket());
}

template <typename Fetch>
void TensorFiles::upload(const TensorTable::Entry &entry, const Placement &placement, Extent local,
                         Device &device, const Fetch &fetch) const {
  std::vector<float> values;
  forEachPiece(local, pieceElements, [&](Extent piece) {
    values.assign(piece.size(), 0);
    placement.forEachStretch(piece, [&](Stretch stretch) {
      fetch(stretch.named, std::span(values).subspan(stretch.local - piece.begin, stretch.count));
    });
    uploadValues(device, entry, placement.indexInShard(piece.begin), values);
  });
}

uint64_t hashTensor(const std::string &name, const StoredTensors::value_type &stored,
                    uint64_t pieceElements, const TakePiece &take) {
  TensorReader reader(stored.second);
  Hasher hasher(hashText(name));
  std::vector<float> values;
  forEachPiece({0, elementCount(stored.second.shape)}, pieceElements, [&](Extent piece) {
    values.resize(piece.size());
    reader.read(piece.begin, values);
    if (!allFinite(values))
      throw InputError("{} in {} holds an infinity or a NaN; use undamaged weights", stored.first,
                       stored.second.file.string());
    hasher.add(std::as_bytes(std::span(values)));
    if (take)
      take(piece, values);
  });
  return hasher.value();
}

uint64_t TensorFiles::check(size_t index, Device *device) const {
  const TensorTable::Entry &entry = table.entries[index];
  Placement placement(*table.artifact, *entry.parameter, job.rank());
  const std::string name = entry.inFiles().name;
  std::optional<uint64_t> firstHash;
  for (const auto &copy : copies[index]) {
    uint64_t hash = hashTensor(name, copy, pieceElements, [&](Extent piece, auto values) {
      if (entry.indexBound() != 0)
        checkIndices(copy, values, entry.indexBound());
      if (device && !firstHash)
        upload(entry, placement, placement.stored(piece), *device,
               [&](uint64_t named, std::span<float> target) {
                 std::copy_n(&values[named - piece.begin], target.size(), target.begin());
               });
    });
    if (firstHash && firstHash != hash)
      throw InputError("{} and {} differ in {}, but the config ties them; set "
                       "model_overrides.{}=false",
                       copies[index].begin()->first, copy.first, copy.second.file.string(),
                       flatbuffers::GetStringView(table.artifact->model()->tying_key()));
    firstHash = hash;
  }
  return *firstHash;
}

uint64_t TensorFiles::readSpare(SpareTensors *kept) const {
  std::vector<uint64_t> sizes;
  for (const auto &stored : spare)
    sizes.push_back(elementCount(stored.second.shape));
  auto keepers = static_cast<int>(std::clamp<uint64_t>(
      std::reduce(sizes.begin(), sizes.end()) / keeperElements, 1, job.size()));
  std::vector<int> shares = shareOut(sizes, keepers);

  if (kept)
    kept->clear();
  uint64_t hashes = 0;
  for (auto share = shares.begin(); const auto &stored : spare) {
    // Evenly spaced, so that no host has much of them.
    SpareTensor tensor{stored.first, stored.second.shape,
                       static_cast<int>(int64_t{*share++} * job.size() / keepers)};
    bool keeps = kept && !isIgnored(tensor.name, table);
    if (tensor.keeper == job.rank()) {
      tensor.values.resize(keeps ? elementCount(tensor.shape) : 0);
      hashes += hashTensor(tensor.name, stored, pieceElements, [&](Extent piece, auto values) {
        if (keeps)
          std::ranges::copy(values, &tensor.values[piece.begin]);
      });
    }
    if (keeps)
      kept->push_back(std::move(tensor));
  }
  return hashes;
}

void TensorFiles::load(size_t index, Device &device) const {
  Placement placement(*table.artifact, *table.entries[index].parameter, job.rank());
  if (placement.stored().empty())
    return;
  if (hasFourBits(bucketOf(table.entries[index])))
    return loadFourBits(index, placement, device);
  const StoredTensor stored = storedOf(index);
  TensorReader reader(stored);
  upload(table.entries[index], placement, placement.stored(), device,
         [&](uint64_t named, std::span<float> target) { reader.read(named, target); });
}

void TensorFiles::loadRows(const TensorTable::Entry &target, const std::string &source,
                           std::span<const int64_t> rows, Device &device) const {
  auto entry = std::ranges::find(table.entries, savedName(*table.artifact->model(), source),
                                 &TensorTable::Entry::name);
  if (entry == table.entries.end())
    throw RunError("the artifact trains rows of {}, which its model lacks", source);
  TensorReader reader(copies[entry - table.entries.begin()].begin()->second);
  uint64_t width = entry->shape.back();
  std::vector<float> values(rows.size() * width);
  if (values.size() != elementCount(target.shape))
    throw RunError("the artifact's {} does not fit its {} tokens", target.name, rows.size());
  for (size_t index = 0; index < rows.size(); ++index)
    reader.read(rows[index] * width, std::span(values).subspan(index * width, width));
  Placement placement(*table.artifact, *target.parameter, job.rank());
  upload(target, placement, placement.stored(), device, [&](uint64_t named, std::span<float> to) {
    std::copy_n(&values[named], to.size(), to.begin());
  });
}

void TensorFiles::loadFourBits(size_t index, const Placement &placement, Device &device) const {
  constexpr uint64_t perWord = 8;
  const schema::Bucket &bucket = bucketOf(table.entries[index]);
  const bool isNf4 = bucket.format() == schema::Format::NF4;
  const uint64_t block = isNf4 ? nf4BlockElements : mxfp4BlockElements;
  const auto scaleOf = isNf4 ? largestMagnitude : mxfp4Scale;
  const auto encode = isNf4 ? encodeNf4 : encodeMxfp4;
  const uint64_t run = bucket.scale_run(), all = elementCount(table.entries[index].shape);
  const StoredTensor stored = storedOf(index);
  TensorReader reader(stored);
  std::vector<float> values, scales;
  std::vector<uint32_t> words;
  forEachPiece(
      placement.stored(), std::max(block, pieceElements / block * block), [&](Extent piece) {
        words.assign(piece.size() / perWord, 0);
        scales.assign(piece.size() / run, 0);
        placement.forEachStretch(piece, [&](Stretch stretch) {
          uint64_t first = stretch.named / block * block, end = stretch.named + stretch.count;
          values.resize(std::min(all, (end + block - 1) / block * block) - first);
          reader.read(first, values);
          float scale = 0;
          for (uint64_t named = stretch.named; named + perWord <= end; named += perWord) {
            if (named == stretch.named || named % block == 0) {
              auto rest = std::span(values).subspan(named / block * block - first);
              scale = scaleOf(rest.first(std::min<uint64_t>(block, rest.size())));
            }
            uint64_t local = stretch.local - piece.begin + (named - stretch.named);
            scales[local / run] = scale;
            words[local / perWord] =
                encode(std::span(values).subspan(named - first).first<perWord>(), scale);
          }
        });
        uint64_t byte = placement.indexInShard(piece.begin) * sizeof(float);
        device.upload(bucket.master() + byte / perWord, std::as_bytes(std::span(words)));
        device.upload(bucket.scales() + byte / run, std::as_bytes(std::span(scales)));
      });
}

} // namespace lfc::runtime
