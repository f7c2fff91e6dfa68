#include "runtime/weights/Safetensors.h"

#include "runtime/options/Mxfp4.h"
#include "runtime/support/E4m3.h"
#include "runtime/support/Error.h"
#include "runtime/support/Json.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <set>

namespace fs = std::filesystem;
using nlohmann::json;

namespace lfc::runtime {
namespace {

constexpr uint64_t maxHeaderBytes = 100'000'000; // the format's own limit

fs::path singlePath(const fs::path &folder, const std::string &stem) {
  return folder / (stem + ".safetensors");
}

fs::path indexPath(const fs::path &folder, const std::string &stem) {
  return folder / (stem + ".safetensors.index.json");
}

/// 0 for any other type.
uint64_t floatBytes(const std::string &type) {
  return type == "F32" ? 4 : type == "F16" || type == "BF16" ? 2 : type == "F8_E4M3" ? 1 : 0;
}

/// 0 for a type that is not read.
uint64_t elementBytes(const std::string &type) {
  return type == "I64" ? 8 : type == "I32" ? 4 : type == "F8_E8M0" ? 1 : floatBytes(type);
}

float widenE8m0(uint8_t bits) { return std::ldexp(1.0F, bits - 127); }
float widenBf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

float widenF16(uint16_t bits) {
  uint32_t sign = (bits & 0x8000U) << 16;
  uint32_t exponent = (bits >> 10) & 0x1FU;
  uint32_t fraction = bits & 0x3FFU;
  uint32_t magnitude = exponent == 0
                           ? std::bit_cast<uint32_t>(static_cast<float>(fraction) * 0x1p-24F)
                           : (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
  return std::bit_cast<float>(sign | magnitude);
}

[[noreturn]] void reject(const fs::path &file, const std::string &reason) {
  throw InputError("{} is truncated or is not a safetensors file: {}; fetch or copy it again",
                   file.string(), reason);
}

bool isSizeList(const json &list) {
  return list.is_array() && std::ranges::all_of(list, [](const json &size) {
           return size.is_number_unsigned() && size.get<int64_t>() >= 0;
         });
}

StoredTensor parseEntry(const fs::path &file, const std::string &name, json &entry,
                        uint64_t dataStart, uint64_t dataBytes) {
  if (!entry.is_object() || !entry["dtype"].is_string() || !isSizeList(entry["shape"]) ||
      !isSizeList(entry["data_offsets"]) || entry["data_offsets"].size() != 2)
    reject(file, name + " lacks a valid dtype, shape or data_offsets");
  uint64_t begin = entry["data_offsets"][0];
  uint64_t end = entry["data_offsets"][1];
  if (begin > end || end > dataBytes)
    reject(file, fmt::format("{} takes bytes {} to {} of {}", name, begin, end, dataBytes));

  StoredTensor tensor{file, entry["dtype"], entry["shape"].get<Shape>(), dataStart + begin,
                      end - begin};
  uint64_t needed = elementBytes(tensor.type);
  bool overflows = false;
  for (int64_t size : tensor.shape)
    overflows |= __builtin_mul_overflow(needed, size, &needed);
  if (elementBytes(tensor.type) != 0 && (overflows || needed != tensor.bytes))
    reject(file, fmt::format("{} has {} bytes, which does not fit its shape", name, tensor.bytes));
  return tensor;
}

StoredTensors listFile(const fs::path &path) {
  InputFile file(path);
  uint64_t headerBytes = 0;
  if (file.size() < sizeof headerBytes)
    reject(path, fmt::format("it has only {} bytes", file.size()));
  file.read(0, std::as_writable_bytes(std::span(&headerBytes, 1)));
  if (headerBytes > std::min(maxHeaderBytes, file.size() - sizeof headerBytes))
    reject(path, fmt::format("its header claims {} bytes of {}", headerBytes, file.size()));
  std::string text(headerBytes, '\0');
  file.read(sizeof headerBytes, std::as_writable_bytes(std::span(text)));
  json header = parseJson(text, "the header of " + path.string());
  if (!header.is_object())
    reject(path, "its header is not a JSON object");
  header.erase("__metadata__");

  uint64_t dataStart = sizeof headerBytes + headerBytes;
  StoredTensors tensors;
  std::multiset<std::pair<uint64_t, uint64_t>> extents;
  for (const auto &item : header.items()) {
    StoredTensor tensor =
        parseEntry(path, item.key(), item.value(), dataStart, file.size() - dataStart);
    extents.emplace(tensor.offset, tensor.bytes);
    tensors.emplace(item.key(), std::move(tensor));
  }
  uint64_t covered = dataStart;
  for (auto [offset, bytes] : extents) {
    if (offset != covered)
      reject(path, "its tensors overlap or leave a gap");
    covered += bytes;
  }
  if (covered != file.size())
    reject(path, "it goes on past its last tensor");
  return tensors;
}

StoredTensors listShards(const fs::path &folder, const fs::path &index) {
  json homes = readJsonObject(index)["weight_map"];
  if (!homes.is_object())
    throw InputError("{} has no weight_map", index.string());
  std::set<std::string> shards;
  for (const json &home : homes) {
    std::string shard = home.is_string() ? home.get<std::string>() : "";
    if (shard.empty() || shard.find('/') != std::string::npos)
      throw InputError("{} names the shard {}, but a shard must be a file in the same folder",
                       index.string(), dumpJson(home));
    shards.insert(shard);
  }

  StoredTensors tensors;
  for (const std::string &shard : shards) {
    for (auto &[name, tensor] : listFile(folder / shard)) {
      if (!homes.contains(name) || homes[name] != shard)
        throw InputError("{} holds {}, but {} does not say so; fetch the folder again",
                         tensor.file.string(), name, index.string());
      tensors.emplace(name, std::move(tensor));
    }
  }
  for (const auto &item : homes.items())
    if (!tensors.contains(item.key()))
      throw InputError("{} says that {} is in {}, which lacks it; fetch the folder again",
                       index.string(), item.key(), dumpJson(item.value()));
  return tensors;
}

json packTensor(const StoredTensor &tensor) {
  return {tensor.file.filename(),
          tensor.type,
          tensor.shape,
          tensor.offset,
          tensor.bytes,
          tensor.scales ? packTensor(*tensor.scales) : json(),
          tensor.block};
}

StoredTensor unpackTensor(const json &fields, const fs::path &folder) {
  auto scales = fields[5].is_null()
                    ? nullptr
                    : std::make_shared<StoredTensor>(unpackTensor(fields[5], folder));
  return {folder / fields[0].get<std::string>(),
          fields[1],
          fields[2].get<Shape>(),
          fields[3],
          fields[4],
          std::move(scales),
          fields[6].get<Shape>()};
}

} // namespace

bool StoredTensor::isFloat() const { return floatBytes(type) != 0 || isMxfp4(); }

uint64_t elementCount(const Shape &shape) {
  return std::accumulate(shape.begin(), shape.end(), uint64_t{1}, std::multiplies());
}

bool hasSafetensors(const fs::path &folder, const std::string &stem) {
  return isFile(singlePath(folder, stem)) || isFile(indexPath(folder, stem));
}

StoredTensors listSafetensors(const fs::path &folder, const std::string &stem) {
  // Where there are both, transformers reads the single file too.
  if (isFile(singlePath(folder, stem)) || !isFile(indexPath(folder, stem)))
    return listFile(singlePath(folder, stem));
  return listShards(folder, indexPath(folder, stem));
}

std::string packListing(const StoredTensors &tensors) {
  json listing = json::object();
  for (const auto &[name, tensor] : tensors)
    listing[name] = packTensor(tensor);
  std::string bytes;
  json::to_cbor(listing, bytes); // unlike JSON, it takes a file name that is not UTF-8
  return bytes;
}

StoredTensors unpackListing(std::string_view bytes, const fs::path &folder) {
  const json listing = json::from_cbor(bytes);
  StoredTensors tensors;
  for (const auto &item : listing.items())
    tensors[item.key()] = unpackTensor(item.value(), folder);
  return tensors;
}

TensorReader::TensorReader(const StoredTensor &tensor) : tensor(tensor), file(tensor.file) {
  if (tensor.view.whole) {
    whole = std::make_unique<TensorReader>(*tensor.view.whole);
  } else if (tensor.isMxfp4()) {
    exponents.emplace(tensor.scales->file);
  } else if (tensor.scales) {
    scales.resize(elementCount(tensor.scales->shape));
    TensorReader(*tensor.scales).read(0, scales);
  }
}

void TensorReader::readMxfp4(uint64_t first, std::span<float> values) {
  constexpr uint64_t size = mxfp4BlockElements;
  const uint64_t end = first + values.size(), firstBlock = first / size;
  std::vector<uint8_t> powers((end + size - 1) / size - firstBlock);
  codes.resize(powers.size() * size / 2);
  exponents->read(tensor.scales->offset + firstBlock, std::as_writable_bytes(std::span(powers)));
  file.read(tensor.offset + firstBlock * size / 2, std::as_writable_bytes(std::span(codes)));
  for (uint64_t at = first; at < end;) {
    const float scale = widenE8m0(powers[at / size - firstBlock]);
    for (uint64_t stop = std::min(end, (at / size + 1) * size); at < stop; ++at)
      values[at - first] =
          mxfp4Values[codes[(at - firstBlock * size) / 2] >> (at % 2 * 4) & 15] * scale;
  }
}

void TensorReader::gatherColumns() {
  const StoredTensor::View &view = tensor.view;
  const int64_t rows = tensor.shape[0], columns = tensor.shape[1];
  const int64_t span = (rows - 1) * view.rowStride + 1;
  gathered.resize(rows * columns);
  std::vector<float> band(transposeBand * span);
  for (int64_t first = 0; first < columns; first += transposeBand) {
    const int64_t width = std::min(transposeBand, columns - first);
    for (int64_t column = 0; column < width; ++column)
      whole->read(view.first + (first + column) * view.columnStride,
                  std::span(band).subspan(column * span, span));
    for (int64_t row = 0; row < rows; ++row)
      for (int64_t column = 0; column < width; ++column)
        gathered[row * columns + first + column] = band[column * span + row * view.rowStride];
  }
}

void TensorReader::readView(uint64_t first, std::span<float> values) {
  const StoredTensor::View &view = tensor.view;
  if (view.columnStride != 1) {
    if (gathered.empty())
      gatherColumns();
    std::ranges::copy(std::span(gathered).subspan(first, values.size()), values.begin());
    return;
  }
  const uint64_t columns = tensor.shape[1];
  if (view.rowStride == tensor.shape[1])
    return whole->read(view.first + first, values);
  for (uint64_t at = first, count = 0; at < first + values.size(); at += count) {
    count = std::min(columns - at % columns, first + values.size() - at);
    whole->read(view.first + at / columns * view.rowStride + at % columns,
                values.subspan(at - first, count));
  }
}

void TensorReader::readScaled(uint64_t first, std::span<float> values) {
  codes.resize(values.size());
  file.read(tensor.offset + first, std::as_writable_bytes(std::span(codes)));
  uint64_t columns = tensor.shape[1], height = tensor.block[0], width = tensor.block[1];
  for (uint64_t index = 0; index < values.size();) {
    uint64_t row = (first + index) / columns, column = (first + index) % columns;
    float scale = scales[row / height * tensor.scales->shape[1] + column / width];
    uint64_t end =
        index + std::min({width - column % width, columns - column, values.size() - index});
    for (; index < end; ++index)
      values[index] = e4m3Values[codes[index]] * scale;
  }
}

template <typename Stored>
void TensorReader::readAs(uint64_t first, std::span<float> values, auto widen) {
  codes.resize(values.size() * sizeof(Stored));
  file.read(tensor.offset + first * sizeof(Stored), std::as_writable_bytes(std::span(codes)));
  for (size_t index = 0; index < values.size(); ++index) {
    Stored stored{};
    std::memcpy(&stored, &codes[index * sizeof stored], sizeof stored);
    values[index] = static_cast<float>(widen(stored));
  }
}

void TensorReader::read(uint64_t first, std::span<float> values) {
  if (whole)
    return readView(first, values);
  if (tensor.isMxfp4())
    return readMxfp4(first, values);
  if (tensor.isFp8())
    return readScaled(first, values);
  if (tensor.type == "F32")
    file.read(tensor.offset + first * sizeof(float), std::as_writable_bytes(values));
  else if (tensor.type == "BF16")
    readAs<uint16_t>(first, values, [](uint16_t bits) { return widenBf16(bits); });
  else if (tensor.type == "F16")
    readAs<uint16_t>(first, values, [](uint16_t bits) { return widenF16(bits); });
  else if (tensor.isPowerOfTwo())
    readAs<uint8_t>(first, values, widenE8m0);
  else if (tensor.type == "I32")
    readAs<int32_t>(first, values, std::identity());
  else
    readAs<int64_t>(first, values, std::identity());
}

std::string safetensorsName(const std::string &stem, size_t index, size_t count) {
  return count == 1 ? singlePath({}, stem).string()
                    : fmt::format("{}-{:05}-of-{:05}.safetensors", stem, index + 1, count);
}

std::string safetensorsHeader(std::span<const NamedShape> tensors) {
  json header = {{"__metadata__", {{"format", "pt"}}}};
  uint64_t offset = 0;
  for (const NamedShape &tensor : tensors) {
    uint64_t next = offset + elementCount(tensor.shape) * tensor.elementBytes;
    header[tensor.name] = {
        {"dtype", tensor.type}, {"shape", tensor.shape}, {"data_offsets", {offset, next}}};
    offset = next;
  }
  std::string text = dumpJson(header);
  uint64_t headerBytes = (text.size() + 7) / 8 * 8; // readers map the values in place
  text.resize(headerBytes, ' ');
  return text.insert(0, reinterpret_cast<const char *>(&headerBytes), sizeof headerBytes);
}

void writeSafetensorsIndex(const fs::path &folder, const std::string &stem,
                           const std::map<std::string, std::string> &homes, uint64_t totalBytes) {
  json index = {{"metadata", {{"total_size", totalBytes}}}, {"weight_map", homes}};
  writeFile(indexPath(folder, stem), dumpJson(index, 2) + "\n");
}

} // namespace lfc::runtime
