#pragma once

#include "runtime/device/Device.h"
#include "runtime/weights/Placement.h"
#include "runtime/weights/TensorTable.h"

#include <cstdint>
#include <filesystem>
#include <vector>

namespace lfc::runtime {

/// A folder's files, matched with a table. All ranks make each call together, and share its errors.
class TensorFiles {
public:
  /// Rank 0 reads the headers. Throws InputError for a missing, misshapen or unexpected tensor.
  TensorFiles(const std::filesystem::path &folder, TensorTable table, Job &job,
              uint64_t pieceElements = defaultPieceElements);

  /// Has each tensor checked by one rank, and returns the fingerprint. If there are devices, each
  /// rank also reads what it stores, and uploads it. Throws InputError for a value that is not
  /// finite, and for copies of a tied tensor that differ. It fills `kept`, if there is one, with
  /// the spare tensors that are not ignored.
  uint64_t read(Device *device, SpareTensors *kept = nullptr) const;

  /// Fills a parameter of another table with these rows of the matrix `source`. This involves no
  /// other rank.
  void loadRows(const TensorTable::Entry &target, const std::string &source,
                std::span<const int64_t> rows, Device &device) const;

private:
  /// Returns the tensor's hash. It passes by anyway, so this also loads it.
  uint64_t check(size_t index, Device *device) const;
  void load(size_t index, Device &device) const;
  void loadFourBits(size_t index, const Placement &placement, Device &device) const;
  /// What the files have of an entry alone.
  StoredTensor storedOf(size_t index) const;
  const schema::Bucket &bucketOf(const TensorTable::Entry &entry) const;
  /// Returns the sum of the hashes of this rank's share of them.
  uint64_t readSpare(SpareTensors *kept) const;
  /// Uploads these stored elements, which `fetch(named, values)` provides.
  template <typename Fetch>
  void upload(const TensorTable::Entry &entry, const Placement &placement, Extent local,
              Device &device, const Fetch &fetch) const;

  TensorTable table;
  Job &job;
  uint64_t pieceElements;
  /// For each entry: a tied tensor may have several, and a stack's matrix has the stack.
  std::vector<StoredTensors> copies;
  StoredTensors spare;
};

using TakePiece = std::function<void(Extent, std::span<const float>)>;

/// Reads a tensor that a table names `name` piece by piece, and returns its term of the
/// fingerprint. Throws InputError for a value that is not finite.
uint64_t hashTensor(const std::string &name, const StoredTensors::value_type &stored,
                    uint64_t pieceElements = defaultPieceElements, const TakePiece &take = {});

} // namespace lfc::runtime
