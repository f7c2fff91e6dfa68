#include "tools/lib/export/ExportTensors.h"

#include "runtime/support/Error.h"
#include "runtime/weights/FilePlan.h"
#include "runtime/weights/Narrowing.h"
#include "runtime/weights/Placement.h"
#include "runtime/weights/WeightNames.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace fs = std::filesystem;

namespace lfc::exporter {
using namespace runtime;
namespace {

/// A router compares sums with its correction bias, which rounding would reorder.
bool staysF32(const std::string &name) { return name.ends_with("correction_bias"); }

/// Masks and positions, which older checkpoints hold beside their weights.
bool isBuffer(const std::string &name, const StoredTensor &tensor) {
  return tensor.type == "BOOL" || name.ends_with("_ids") ||
         (name.ends_with(".bias") && tensor.shape.size() == 4);
}

bool holdsFusedExperts(const StoredTensors::value_type &stored) {
  return stored.first.find(".experts.") != std::string::npos && stored.second.shape.size() == 3;
}

NamedShape headerOf(const std::string &name, const StoredTensor &tensor, const std::string &type) {
  uint64_t count = elementCount(tensor.shape);
  if (!tensor.isFloat())
    return {name, tensor.shape, tensor.type, count == 0 ? 1 : tensor.bytes / count};
  if (type == "f32" || staysF32(name))
    return {name, tensor.shape};
  return {name, tensor.shape, type == "bf16" ? "BF16" : "F16", sizeof(uint16_t)};
}

/// Rounds to the nearest, and ties to even. What is too large becomes infinite.
uint16_t roundToF16(float value) {
  constexpr uint32_t infinity = 0x7C00, exponentShift = (127 - 15) << 23;
  float magnitude = std::abs(value);
  uint32_t bits = magnitude < 0x1p-14F
                      ? static_cast<uint32_t>(std::nearbyint(magnitude * 0x1p24F))
                      : dropBits(std::bit_cast<uint32_t>(magnitude) - exponentShift, 13);
  return (std::signbit(value) ? 0x8000 : 0) | std::min(bits, infinity);
}

void writeValues(OutputFile &file, const NamedShape &header, std::span<const float> values) {
  if (!allFinite(values))
    throw InputError("{} holds an infinity or a NaN; use undamaged weights", header.name);
  if (header.type == "F32")
    return file.write(std::as_bytes(values));
  std::vector<uint16_t> narrow(values.size());
  std::ranges::transform(values, narrow.begin(), header.type == "F16" ? roundToF16 : roundToBf16);
  if (header.type == "F16" &&
      std::ranges::any_of(narrow, [](uint16_t bits) { return (bits & 0x7C00) == 0x7C00; }))
    throw InputError("{} has a value of {}, and f16 ends at 65504; use --dtype bf16", header.name,
                     largestMagnitude(values));
  file.write(std::as_bytes(std::span(narrow)));
}

void writeTensor(OutputFile &file, const NamedShape &header, const MergedTensor &tensor) {
  const StoredTensor &stored = tensor.stored;
  if (!stored.isFloat()) {
    InputFile source(stored.file);
    forEachPiece({0, stored.bytes}, defaultPieceElements, [&](Extent piece) {
      std::vector<std::byte> bytes(piece.size());
      source.read(stored.offset + piece.begin, bytes);
      file.write(bytes);
    });
    return;
  }
  MergedReader reader(tensor);
  uint64_t granule = reader.granule();
  std::vector<float> values;
  forEachPiece({0, elementCount(stored.shape)},
               std::max(granule, defaultPieceElements / granule * granule), [&](Extent piece) {
                 values.resize(piece.size());
                 reader.read(piece.begin, values);
                 writeValues(file, header, values);
               });
}

uint64_t bytesOf(const NamedShape &header) {
  return elementCount(header.shape) * header.elementBytes;
}

} // namespace

MergedTensors listForExport(const fs::path &folder, const std::string &stem, CompiledNames *names) {
  if (!hasSafetensors(folder, stem))
    throw InputError("{} has no {}.safetensors, whole or in shards, so there is nothing to export",
                     folder.string(), stem);
  StoredTensors stored = listWeights(folder, stem);
  if (names && std::ranges::any_of(stored, holdsFusedExperts) && names->model())
    stored = asPublished(stored, *names->model());
  MergedTensors tensors;
  for (const auto &[name, tensor] : stored) {
    if (!isBuffer(name, tensor))
      checkWeightType(name, tensor);
    tensors[name] = {tensor};
  }
  return tensors;
}

std::string exactType(const MergedTensors &tensors) {
  auto allStay = [&](std::string_view type) {
    return std::ranges::all_of(tensors, [&](const auto &each) {
      const auto &[name, tensor] = each;
      return !tensor.stored.isFloat() || staysF32(name) ||
             (tensor.stored.type == type && !tensor.roundsToNf4 && tensor.newRows.empty() &&
              !tensor.change);
    });
  };
  return allStay("BF16") ? "bf16" : allStay("F16") ? "f16" : "f32";
}

void exportTensors(const MergedTensors &tensors, const std::string &stem, const fs::path &to,
                   const std::string &type) {
  // PEFT reads no shards.
  uint64_t limit = stem == "model" ? SaveLimits().fileBytes : UINT64_MAX, filled = 0, total = 0;
  std::vector<std::vector<NamedShape>> files(1);
  for (const auto &[name, tensor] : tensors) {
    NamedShape header = headerOf(name, tensor.stored, type);
    if (filled > 0 && filled + bytesOf(header) > limit)
      files.emplace_back(), filled = 0;
    files.back().push_back(header);
    filled += bytesOf(header);
    total += bytesOf(header);
  }
  std::map<std::string, std::string> homes;
  for (size_t number = 0; number < files.size(); ++number) {
    // The widest first, so that each is aligned.
    std::ranges::sort(files[number], [](const NamedShape &a, const NamedShape &b) {
      return std::tie(b.elementBytes, a.name) < std::tie(a.elementBytes, b.name);
    });
    std::string name = safetensorsName(stem, number, files.size());
    OutputFile file(to / name);
    file.write(safetensorsHeader(files[number]));
    for (const NamedShape &header : files[number]) {
      writeTensor(file, header, tensors.at(header.name));
      homes[header.name] = name;
    }
    file.sync();
  }
  if (files.size() > 1)
    writeSafetensorsIndex(to, stem, homes, total);
}

} // namespace lfc::exporter
