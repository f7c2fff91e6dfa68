// Saving goes in rounds. In round r each writer collects its r-th piece, and then all write at the
// same time. Every rank passes its messages in one common order, by round and then by writer, so
// the earliest message that is still open always has both its ends ready: nothing can deadlock.

#include "runtime/weights/SaveTensors.h"

#include "runtime/ranks/Agreement.h"
#include "runtime/support/Error.h"
#include "runtime/support/Hash.h"
#include "runtime/weights/Placement.h"
#include "runtime/weights/ShardAccess.h"

#include <algorithm>
#include <optional>

namespace fs = std::filesystem;

namespace lfc::runtime {
namespace {

/// A piece of a tensor that this rank writes, or has a part of.
struct Duty {
  uint64_t round;
  size_t file;
  size_t tensor;
  Extent named;
};

/// One rank's files, which take their tensors' pieces in order.
class OwnFiles {
public:
  OwnFiles(const fs::path &folder, const TensorTable &table, const std::vector<PlannedFile> &files,
           int rank)
      : folder(folder), table(table), files(files), rank(rank) {
    for (size_t index = 0; index < files.size(); ++index) {
      if (files[index].writer != rank)
        continue;
      std::vector<NamedShape> tensors;
      for (size_t tensor : files[index].tensors)
        if (table.entries[tensor].beginsTensor())
          tensors.push_back(table.entries[tensor].inFiles());
      OutputFile &output = outputs.try_emplace(index, folder / files[index].name).first->second;
      output.write(safetensorsHeader(tensors));
    }
  }

  void write(const Duty &duty, std::span<const float> values) {
    const TensorTable::Entry &entry = table.entries[duty.tensor];
    if (!allFinite(values))
      throw RunError("{} has overflowed; lower optimizer.lr", entry.name);
    if (duty.named.begin == 0 && entry.beginsTensor()) {
      hasher.emplace(hashText(entry.inFiles().name));
      stacker.reset();
      if (entry.stack)
        stacker.emplace(*entry.stack);
    }
    auto append = [&](std::span<const float> inOrder) {
      hasher->add(std::as_bytes(inOrder));
      if (entry.indexBound() == 0)
        return outputs.at(duty.file).write(std::as_bytes(inOrder));
      const std::vector<int64_t> indices(inOrder.begin(), inOrder.end());
      outputs.at(duty.file).write(std::as_bytes(std::span(indices)));
    };
    if (stacker)
      stacker->add(values, append);
    else
      append(values);
    if (duty.named.end == elementCount(entry.shape) && entry.endsTensor())
      fingerprint += hasher->value();
    // One sync of a whole file could outlast `timeout`.
    unsyncedBytes += values.size_bytes();
    if (unsyncedBytes >= mostUnsyncedBytes) {
      outputs.at(duty.file).sync();
      unsyncedBytes = 0;
    }
  }

  /// Returns these tensors' term of the fingerprint.
  uint64_t finish() {
    for (auto &[index, output] : outputs)
      output.sync();
    if (rank == 0 && files.size() > 1) {
      std::map<std::string, std::string> homes;
      uint64_t bytes = 0;
      for (const PlannedFile &file : files)
        for (size_t tensor : file.tensors) {
          const NamedShape stored = table.entries[tensor].inFiles();
          homes[stored.name] = file.name;
          bytes += elementCount(table.entries[tensor].shape) * stored.elementBytes;
        }
      writeSafetensorsIndex(folder, table.stem, homes, bytes);
    }
    return fingerprint;
  }

private:
  static constexpr uint64_t mostUnsyncedBytes = 1 << 30;

  const fs::path &folder;
  const TensorTable &table;
  const std::vector<PlannedFile> &files;
  int rank;
  std::map<size_t, OutputFile> outputs; ///< by their place in `files`
  std::optional<Hasher> hasher;
  std::optional<Stacker> stacker;
  uint64_t fingerprint = 0, unsyncedBytes = 0;
};

/// Brings each piece to its writer.
class Collector {
public:
  Collector(const TensorTable &table, Device &device, Job &job, const SaveLimits &limits)
      : files(planFiles(table, limits)), table(table), device(device), job(job),
        pieceElements(limits.pieceElements) {}

  /// For each of this rank's pieces, in order: fills `roomFor(elements)`, and at the end of that
  /// round calls `take(duty)`.
  void run(const auto &roomFor, const auto &take) {
    std::optional<Duty> collected;
    for (const Duty &duty : listDuties()) {
      if (collected && collected->round != duty.round)
        take(*std::exchange(collected, std::nullopt));
      if (files[duty.file].writer == job.rank()) {
        collect(duty, roomFor(duty.named.size()));
        collected = duty;
      } else {
        send(duty);
      }
    }
    if (collected)
      take(*collected);
  }

  const std::vector<PlannedFile> files;
  /// A rank that has failed goes on with its messages, which the others wait for.
  HeldFailure failure;

private:
  Placement placement(size_t tensor, int rank) const {
    return {*table.artifact, *table.entries[tensor].parameter, rank};
  }

  std::vector<Duty> listDuties() const {
    std::vector<Duty> duties;
    uint64_t round = 0;
    for (size_t file = 0; file < files.size(); ++file) {
      if (file > 0 && files[file].writer != files[file - 1].writer)
        round = 0;
      bool writes = files[file].writer == job.rank();
      for (size_t tensor : files[file].tensors) {
        std::optional<Placement> own;
        if (!writes && table.entries[tensor].parameter)
          own = placement(tensor, job.rank());
        uint64_t count = elementCount(table.entries[tensor].shape);
        if (writes || (own && own->isFirstReplica() && !own->stored().empty()))
          forEachPiece({0, count}, pieceElements, [&](Extent named) {
            if (writes || !own->stored(named).empty())
              duties.push_back({round + named.begin / pieceElements, file, tensor, named});
          });
        round += (count + pieceElements - 1) / pieceElements;
      }
    }
    std::ranges::sort(duties, {},
                      [](const Duty &duty) { return std::pair(duty.round, duty.file); });
    return duties;
  }

  void download(size_t tensor, const Placement &own, uint64_t local, std::span<float> values) {
    failure.attempt(
        [&] { downloadValues(device, table.entries[tensor], own.indexInShard(local), values); });
  }

  void send(const Duty &duty) {
    Placement own = placement(duty.tensor, job.rank());
    forEachPiece(own.stored(duty.named), pieceElements, [&](Extent local) {
      message.resize(local.size());
      download(duty.tensor, own, local.begin, message);
      job.send(files[duty.file].writer, std::as_bytes(std::span(message)));
    });
  }

  void collect(const Duty &duty, std::span<float> piece) {
    if (const SpareTensor *spare = table.entries[duty.tensor].spare) {
      std::copy_n(&spare->values[duty.named.begin], piece.size(), piece.begin());
      return;
    }
    const schema::Parameter &parameter = *table.entries[duty.tensor].parameter;
    for (int holder : Placement::holders(*table.artifact, parameter, duty.named)) {
      Placement part = placement(duty.tensor, holder);
      forEachPiece(part.stored(duty.named), pieceElements, [&](Extent local) {
        auto fetch = [&](std::span<float> values) {
          if (holder == job.rank())
            download(duty.tensor, part, local.begin, values);
          else
            job.receive(holder, std::as_writable_bytes(values));
        };
        bool isFetched = false;
        part.forEachStretch(local, [&](Stretch stretch) {
          std::span place = piece.subspan(stretch.named - duty.named.begin, stretch.count);
          if (stretch.count == local.size()) { // as is usual, which saves a copy
            fetch(place);
          } else {
            message.resize(local.size());
            if (!isFetched)
              fetch(message);
            std::copy_n(&message[stretch.local - local.begin], stretch.count, place.begin());
          }
          isFetched = true;
        });
        if (!isFetched) { // it is all padding, but is sent
          message.resize(local.size());
          fetch(message);
        }
      });
    }
  }

  const TensorTable &table;
  Device &device;
  Job &job;
  uint64_t pieceElements;
  std::vector<float> message;
};

} // namespace

uint64_t saveTensors(const fs::path &folder, const TensorTable &table, Device &device, Job &job,
                     const SaveLimits &limits) {
  Collector collector(table, device, job, limits);
  HeldFailure &failure = collector.failure;
  std::optional<OwnFiles> own;
  failure.attempt([&] { own.emplace(folder, table, collector.files, job.rank()); });
  std::vector<float> piece;
  collector.run(
      [&](uint64_t elements) {
        piece.resize(elements);
        return std::span(piece);
      },
      [&](const Duty &duty) { failure.attempt([&] { own->write(duty, piece); }); });
  // Only now, since a writer that waits for its disk holds up those whom it sends to.
  uint64_t fingerprint = 0;
  failure.attempt([&] { fingerprint = own->finish(); });
  failure.share(job);
  return sumOver(job, fingerprint);
}

uint64_t elementsWrittenBy(int rank, const TensorTable &table, const SaveLimits &limits) {
  uint64_t elements = 0;
  for (const PlannedFile &file : planFiles(table, limits))
    for (size_t tensor : file.tensors)
      elements += file.writer == rank ? elementCount(table.entries[tensor].shape) : 0;
  return elements;
}

void collectTensors(std::span<float> copy, const TensorTable &table, Device &device, Job &job,
                    const SaveLimits &limits) {
  Collector collector(table, device, job, limits);
  collector.run(
      [&](uint64_t elements) {
        return std::exchange(copy, copy.subspan(elements)).first(elements);
      },
      [](const Duty &) {});
  collector.failure.share(job);
}

uint64_t writeCollected(const fs::path &folder, std::span<const float> copy,
                        const TensorTable &table, int rank, const SaveLimits &limits) {
  std::vector<PlannedFile> files = planFiles(table, limits);
  OwnFiles own(folder, table, files, rank);
  for (size_t file = 0; file < files.size(); ++file) {
    if (files[file].writer != rank)
      continue;
    for (size_t tensor : files[file].tensors)
      forEachPiece({0, elementCount(table.entries[tensor].shape)}, limits.pieceElements,
                   [&](Extent named) {
                     own.write({0, file, tensor, named}, copy.first(named.size()));
                     copy = copy.subspan(named.size());
                   });
  }
  return own.finish();
}

} // namespace lfc::runtime
