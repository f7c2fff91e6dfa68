#include "runtime/weights/TensorFiles.h"

#include "runtime/support/Agreement.h"
#include "runtime/support/Error.h"
#include "runtime/support/Hash.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <optional>

namespace fs = std::filesystem;

namespace lfc::runtime {
namespace {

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

std::vector<StoredTensors> match(const fs::path &folder, StoredTensors stored,
                                 const TensorTable &table) {
  std::vector<StoredTensors> copies;
  std::vector<std::string> missing;
  for (const TensorTable::Entry &entry : table.entries) {
    copies.push_back(takeCopies(stored, entry, table.optionalPrefix));
    if (copies.back().empty())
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
  return copies;
}

} // namespace

TensorFiles::TensorFiles(const fs::path &folder, TensorTable tensors, Job &job,
                         uint64_t pieceElements)
    : table(std::move(tensors)), job(job), pieceElements(pieceElements) {
  std::string listing =
      askFirstRank(job, [&] { return packListing(listSafetensors(folder, table.stem)); });
  together(job, [&] { copies = match(folder, unpackListing(listing, folder), table); });
}

uint64_t TensorFiles::read(Device *device) const {
  uint64_t fingerprint = 0;
  together(job, [&] {
    std::vector<uint64_t> sizes(copies.size());
    for (size_t index = 0; index < copies.size(); ++index)
      sizes[index] = copies[index].size() * elementCount(table.entries[index].shape);
    std::vector<int> checkers = shareOut(sizes, job.size());
    for (size_t index = 0; index < copies.size(); ++index) {
      if (checkers[index] == job.rank())
        fingerprint += check(index, device);
      else if (device)
        load(index, *device);
    }
  });
  std::vector<uint64_t> parts = gatherValues(job, fingerprint);
  return std::reduce(parts.begin(), parts.end());
}

template <typename Fetch>
void TensorFiles::upload(size_t index, const Placement &placement, Extent local, Device &device,
                         const Fetch &fetch) const {
  std::vector<float> values;
  forEachPiece(local, pieceElements, [&](Extent piece) {
    values.assign(piece.size(), 0);
    placement.forEachStretch(piece, [&](Stretch stretch) {
      fetch(stretch.named, std::span(values).subspan(stretch.local - piece.begin, stretch.count));
    });
    device.upload(table.entries[index].shardOffset + placement.byteInShard(piece.begin),
                  std::as_bytes(std::span(values)));
  });
}

uint64_t TensorFiles::check(size_t index, Device *device) const {
  const TensorTable::Entry &entry = table.entries[index];
  Placement placement(*table.artifact, *entry.parameter, job.rank());
  std::optional<uint64_t> firstHash;
  std::vector<float> values;
  for (const auto &[name, tensor] : copies[index]) {
    TensorReader reader(tensor);
    Hasher hasher(hashText(entry.name));
    forEachPiece({0, elementCount(entry.shape)}, pieceElements, [&](Extent piece) {
      values.resize(piece.size());
      reader.read(piece.begin, values);
      if (!allFinite(values))
        throw InputError("{} in {} holds an infinity or a NaN; use undamaged weights", name,
                         tensor.file.string());
      hasher.add(std::as_bytes(std::span(values)));
      if (device && !firstHash)
        upload(index, placement, placement.stored(piece), *device,
               [&](uint64_t named, std::span<float> target) {
                 std::copy_n(&values[named - piece.begin], target.size(), target.begin());
               });
    });
    if (firstHash && firstHash != hasher.value())
      throw InputError("{} and {} differ in {}, but the config ties them; set "
                       "model_overrides.tie_word_embeddings=false",
                       copies[index].begin()->first, name, tensor.file.string());
    firstHash = hasher.value();
  }
  return *firstHash;
}

void TensorFiles::load(size_t index, Device &device) const {
  Placement placement(*table.artifact, *table.entries[index].parameter, job.rank());
  if (placement.stored().empty())
    return;
  TensorReader reader(copies[index].begin()->second);
  upload(index, placement, placement.stored(), device,
         [&](uint64_t named, std::span<float> target) { reader.read(named, target); });
}

} // namespace lfc::runtime
