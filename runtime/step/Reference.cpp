#include "runtime/step/Reference.h"

#include "runtime/ranks/Agreement.h"
#include "runtime/step/Stepper.h"
#include "runtime/support/Error.h"
#include "runtime/support/Hash.h"
#include "runtime/support/Units.h"
#include "runtime/weights/Safetensors.h"

#include <cmath>
#include <cstring>

namespace lfc::runtime {
namespace {

constexpr const char *marginsFolder = "reference";

/// Sums over tokens are of no use to a loss that wants means.
std::string marginsStem(const schema::Artifact &artifact) {
  return artifact.averages_tokens() ? "mean_margins" : "margins";
}

/// A tensor is named by its set's fingerprint, and then by this.
std::string checksumOf(std::span<const float> margins) {
  return fmt::format(" {:016x}", hashBytes(std::as_bytes(margins), 0));
}

} // namespace

std::optional<float> ReferenceMargins::at(const Dataset &data, uint64_t position,
                                          uint64_t pair) const {
  Dataset::Place place = data.locate(position);
  auto set = sets.find(place.set->fingerprint());
  pair += place.set->itemsBefore(place.sequence);
  if (set == sets.end() || pair >= set->second.size() || std::isnan(set->second[pair]))
    return std::nullopt;
  return set->second[pair];
}

bool ReferenceMargins::covers(const Batch &all) const {
  for (uint64_t sequence = 0; sequence < all.sequences; ++sequence)
    if (!at(*all.data, all.position + sequence))
      return false;
  return true;
}

void ReferenceMargins::compute(const Batch &all, const schema::Artifact &artifact, Stepper &stepper,
                               Log &log, const std::function<void()> &afterBatch) {
  uint64_t batchSize = artifact.global_batch_size(),
           perSequence = artifact.batching()->pairs_per_row();
  std::vector<float> margins(batchSize * perSequence);
  Clock::time_point lastNote = Clock::now();
  uint64_t scored = 0;
  for (uint64_t done = 0; done < all.sequences; done += batchSize) {
    Batch batch{all.data, all.position + done, std::min(batchSize, all.sequences - done)};
    if (covers(batch))
      continue;
    stepper.evaluate(batch);
    stepper.download("margins", margins);
    for (uint64_t sequence = 0; sequence < batch.sequences; ++sequence) {
      Dataset::Place place = all.data->locate(batch.position + sequence);
      std::vector<float> &set = sets[place.set->fingerprint()];
      set.resize(place.set->itemsBefore(place.set->sequenceCount()), NAN);
      const float *margin = &margins[sequence * perSequence];
      for (uint64_t pair = place.set->itemsBefore(place.sequence);
           pair < place.set->itemsBefore(place.sequence + 1); ++pair, ++margin) {
        if (!std::isfinite(*margin))
          throw Shared<InputError>("dpo.reference gives a pair a score that is not finite; use "
                                   "undamaged weights, or set precision=f32");
        if (std::isnan(set[pair]))
          set[pair] = *margin, ++scored;
      }
    }
    if (Clock::now() - lastNote > std::chrono::seconds(10)) {
      log.note("  {} pairs so far", scored);
      lastNote = Clock::now();
    }
    afterBatch();
  }
}

void ReferenceMargins::load(const fs::path &checkpoint, const schema::Artifact &artifact,
                            Job &job) {
  // Each set's name, and then its margins.
  std::vector<std::string> parts;
  onFirstRank(job, [&] {
    try {
      for (const auto &[name, tensor] :
           listSafetensors(checkpoint / marginsFolder, marginsStem(artifact))) {
        if (tensor.type != "F32")
          continue;
        std::vector<float> margins(elementCount(tensor.shape));
        TensorReader(tensor).read(0, margins);
        if (std::string checksum = checksumOf(margins); name.ends_with(checksum))
          parts.insert(parts.end(),
                       {name.substr(0, name.size() - checksum.size()),
                        std::string(reinterpret_cast<const char *>(margins.data()), tensor.bytes)});
      }
    } catch (const InputError &) {
      parts.clear();
    }
  });
  parts.resize(sumOver(job, parts.size()));
  for (size_t part = 0; part < parts.size(); part += 2) {
    std::vector<float> &margins = sets[broadcast(job, parts[part])];
    std::string bytes = broadcast(job, parts[part + 1]);
    margins.resize(bytes.size() / sizeof(float), NAN);
    for (size_t pair = 0; pair < margins.size(); ++pair)
      if (std::isnan(margins[pair]))
        std::memcpy(&margins[pair], &bytes[pair * sizeof(float)], sizeof(float));
  }
}

void ReferenceMargins::save(const fs::path &checkpoint, const schema::Artifact &artifact) const {
  if (sets.empty())
    return;
  std::vector<NamedShape> tensors;
  tensors.reserve(sets.size());
  for (const auto &[name, margins] : sets)
    tensors.push_back({name + checksumOf(margins), {std::ssize(margins)}});
  createFolder(checkpoint / marginsFolder);
  OutputFile file(checkpoint / marginsFolder / safetensorsName(marginsStem(artifact), 0, 1));
  file.write(safetensorsHeader(tensors));
  for (const auto &[name, margins] : sets)
    file.write(std::as_bytes(std::span(margins)));
  file.sync();
  syncFolder(checkpoint / marginsFolder);
}

} // namespace lfc::runtime
