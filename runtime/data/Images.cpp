#include "runtime/data/Images.h"

#include "runtime/support/Error.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

namespace lfc::runtime {
namespace {

struct ImageHeader {
  uint32_t height, width; ///< in patches
  uint32_t patchSize, mergeSize;
  /// For each colour: a byte b stands for b x scale + offset.
  std::array<float, 3> scales, offsets;

  uint64_t patches() const { return uint64_t{height} * width; }
};

struct StoredImage {
  ImageHeader header{};
  std::span<const std::byte> pixels;
};

/// Takes the first image off `images`.
StoredImage takeImage(StoredImages &images, const ImageFormat &format) {
  constexpr uint32_t longestSide = 1 << 16;
  StoredImage image;
  ImageHeader &header = image.header;
  if (images.size() < sizeof header)
    throw InputError("has more image tokens than its images need, or its images are cut short");
  std::memcpy(&header, images.data(), sizeof header);
  if (header.patchSize != format.patchSize || header.mergeSize != format.mergeSize)
    throw InputError(
        "has patches of {} pixels, {} to a token's side, but the model takes {} and {}",
        header.patchSize, header.mergeSize, format.patchSize, format.mergeSize);
  auto isSide = [&](uint32_t side) {
    return side > 0 && side <= longestSide && side % format.mergeSize == 0;
  };
  auto isFinite = [](float number) { return std::isfinite(number); };
  uint64_t bytes = header.patches() * format.valuesPerPatch();
  if (!isSide(header.height) || !isSide(header.width) || bytes > images.size() - sizeof header ||
      !std::ranges::all_of(header.scales, isFinite) ||
      !std::ranges::all_of(header.offsets, isFinite))
    throw InputError("has a damaged image of {} x {} patches", header.height, header.width);
  image.pixels = images.subspan(sizeof header, bytes);
  images = images.subspan(sizeof header + bytes);
  return image;
}

/// Calls `visit` with each image that begins in `tokens`, and the place of its first token.
template <typename Visit>
void forEachImage(StoredImages &images, std::span<const int32_t> tokens, const ImageFormat &format,
                  const Visit &visit) {
  for (uint64_t at = 0; at < tokens.size();) {
    if (tokens[at] != format.imageToken) {
      ++at;
      continue;
    }
    StoredImage image = takeImage(images, format);
    uint64_t cells = image.header.patches() / format.patchesPerCell();
    visit(image, at, cells);
    at += cells;
  }
}

void normalize(const StoredImage &image, const ImageFormat &format, float *values) {
  uint64_t plane = format.valuesPerPatch() / 3;
  for (uint64_t first = 0, color = 0; first < image.pixels.size();
       first += plane, color = (color + 1) % 3) {
    float scale = image.header.scales[color], offset = image.header.offsets[color];
    for (uint64_t at = first; at < first + plane; ++at)
      values[at] = static_cast<float>(image.pixels[at]) * scale + offset;
  }
}

} // namespace

ImageFormat imageFormatOf(const schema::Artifact &artifact) {
  const schema::Vision *vision = artifact.vision();
  if (!vision)
    return {};
  return {vision->patches(),
          vision->patch_size(),
          vision->merge_size(),
          vision->image_token(),
          {vision->row_steps()->begin(), vision->row_steps()->end()},
          {vision->column_steps()->begin(), vision->column_steps()->end()}};
}

void checkImages(StoredImages images, std::span<const int32_t> tokens, const ImageFormat &format) {
  forEachImage(images, tokens, format, [&](const StoredImage &, uint64_t first, uint64_t cells) {
    auto own = tokens.subspan(first, std::min(cells, tokens.size() - first));
    if (std::cmp_not_equal(std::ranges::count(own, format.imageToken), cells))
      throw InputError("has an image that needs {} image tokens in a row, from token {} on", cells,
                       first);
  });
  if (!images.empty())
    throw InputError("has an image for which no token stands (the image token is {})",
                     format.imageToken);
}

uint64_t lengthWithWholeImages(StoredImages images, std::span<const int32_t> tokens, uint64_t most,
                               const ImageFormat &format) {
  uint64_t length = std::min(most, tokens.size());
  forEachImage(images, tokens.first(length), format,
               [&](const StoredImage &, uint64_t first, uint64_t cells) {
                 if (first + cells > length)
                   length = first;
               });
  return length;
}

uint64_t patchesFor(std::span<const int32_t> tokens, const ImageFormat &format) {
  return std::ranges::count(tokens, format.imageToken) * format.patchesPerCell();
}

SequenceImages::SequenceImages(const ImageFormat &format, uint64_t length)
    : patches(format.patches * format.valuesPerPatch()), patchPlaces(4 * format.patches),
      patchSpans(2 * format.patches), cellTokens(format.patches / format.patchesPerCell()),
      tokenCells(format.patches > 0 ? length : 0),
      gridPositions(format.positionAxes() * tokenCells.size()), format(format) {
  clear();
}

int64_t SequenceImages::placeToken(uint64_t token, int64_t start, int64_t row, int64_t column) {
  int64_t greatest = start;
  for (size_t axis = 0, axes = positionAxes(); axis < axes; ++axis) {
    int64_t coordinate = start + row * format.rowSteps[axis] + column * format.columnSteps[axis];
    gridPositions[token * axes + axis] = static_cast<int32_t>(coordinate);
    greatest = std::max(greatest, coordinate);
  }
  return greatest;
}

void SequenceImages::clear() {
  std::fill_n(patches.begin(), usedCells * format.patchesPerCell() * format.valuesPerPatch(), 0.F);
  usedCells = 0;
  std::ranges::fill(patchPlaces, 0);
  std::ranges::fill(cellTokens, -1);
  std::ranges::fill(tokenCells, -1);
  for (int64_t token = 0; token < std::ssize(tokenCells); ++token)
    placeToken(token, token);
}

void SequenceImages::add(StoredImages images, std::span<const int32_t> tokens, uint64_t first) {
  uint64_t next = first;
  int64_t position = 0;
  auto addText = [&](uint64_t end) {
    for (; next < end; ++next)
      placeToken(next, position++);
  };
  const auto merge = static_cast<int32_t>(format.mergeSize);
  forEachImage(images, tokens, format, [&](const StoredImage &image, uint64_t at, uint64_t cells) {
    addText(first + at);
    auto height = static_cast<int32_t>(image.header.height),
         width = static_cast<int32_t>(image.header.width);
    uint64_t patch = usedCells * format.patchesPerCell();
    std::array span = {static_cast<int32_t>(patch),
                       static_cast<int32_t>(patch + image.header.patches())};
    normalize(image, format, &patches[patch * format.valuesPerPatch()]);
    const int64_t start = position;
    for (int32_t cell = 0; std::cmp_less(cell, cells); ++cell, ++next, ++usedCells) {
      int32_t row = cell / (width / merge), column = cell % (width / merge);
      position = placeToken(next, start, row, column) + 1; // the last cell has the greatest
      tokenCells[next] = static_cast<int32_t>(usedCells);
      cellTokens[usedCells] = static_cast<int32_t>(next);
      for (int32_t part = 0; part < merge * merge; ++part, ++patch) {
        std::ranges::copy(
            std::array{row * merge + part / merge, column * merge + part % merge, height, width},
            &patchPlaces[4 * patch]);
        std::ranges::copy(span, &patchSpans[2 * patch]);
      }
    }
  });
  addText(tokenCells.size());
}

} // namespace lfc::runtime
