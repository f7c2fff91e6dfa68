// A set of tensors is STEM.safetensors, or the shards that STEM.safetensors.index.json lists.

#pragma once

#include "runtime/support/File.h"

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lfc::runtime {

using Shape = std::vector<int64_t>;

/// A matrix is transposed so many columns at a time, which stay in the cache.
constexpr int64_t transposeBand = 16;

struct StoredTensor {
  std::filesystem::path file;
  std::string type; ///< as the file has it: `F32`, `BF16`, `BOOL`
  Shape shape;
  uint64_t offset = 0; ///< from the start of the file
  uint64_t bytes = 0;
  /// An FP8 matrix has a factor in `scales` for each `block` of it. MXFP4 has an exponent there.
  std::shared_ptr<const StoredTensor> scales;
  Shape block;
  /// With a `whole`, this is a matrix among that tensor's elements.
  struct View {
    std::shared_ptr<const StoredTensor> whole;
    int64_t first = 0, rowStride = 0, columnStride = 0;
  } view;

  /// Whether it is f32, f16, bf16, FP8 or MXFP4.
  bool isFloat() const;
  bool isInteger() const { return type == "I64" || type == "I32"; }
  bool isPowerOfTwo() const { return type == "F8_E8M0"; }
  bool isFp8() const { return type == "F8_E4M3"; }
  bool isMxfp4() const { return type == "U8" && scales; }
};

using StoredTensors = std::map<std::string, StoredTensor>;

bool hasSafetensors(const std::filesystem::path &folder, const std::string &stem);

/// Reads and checks the headers. Throws InputError.
StoredTensors listSafetensors(const std::filesystem::path &folder, const std::string &stem);

/// A folder's listing as bytes, and back, so that one rank can read the headers for all.
std::string packListing(const StoredTensors &tensors);
StoredTensors unpackListing(std::string_view bytes, const std::filesystem::path &folder);

class TensorReader {
public:
  /// The tensor must outlive the reader, be of one of the three kinds above, and have its scales if
  /// it is FP8.
  explicit TensorReader(const StoredTensor &tensor);

  /// Fills `values` from element `first` on.
  void read(uint64_t first, std::span<float> values);

private:
  template <typename Stored>
  void readAs(uint64_t first, std::span<float> values, auto widen);
  void readScaled(uint64_t first, std::span<float> values);
  void readMxfp4(uint64_t first, std::span<float> values);
  void readView(uint64_t first, std::span<float> values);
  void gatherColumns();

  const StoredTensor &tensor;
  InputFile file;
  std::vector<uint8_t> codes;
  std::vector<float> scales;
  std::optional<InputFile> exponents;
  std::unique_ptr<TensorReader> whole;
  std::vector<float> gathered; ///< all of a view whose rows are not runs of its whole
};

struct NamedShape {
  std::string name;
  Shape shape;
  std::string type = "F32";
  uint64_t elementBytes = sizeof(float);
};

/// The name of one of a set's `count` files.
std::string safetensorsName(const std::string &stem, size_t index, size_t count);
/// What comes before the values in a file that holds these tensors in this order.
std::string safetensorsHeader(std::span<const NamedShape> tensors);
/// `homes` has each tensor's file. Only a set of several files has an index.
void writeSafetensorsIndex(const std::filesystem::path &folder, const std::string &stem,
                           const std::map<std::string, std::string> &homes, uint64_t totalBytes);

uint64_t elementCount(const Shape &shape);

} // namespace lfc::runtime
