// Images as `lfc prepare` stores them, and as a program's inputs want them. docs/images.md has the
// stored form, and `Vision` in Artifact.fbs the other.

#pragma once

#include "runtime/artifact/Artifact_generated.h"

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace lfc::runtime {

/// As the artifact's `Vision`. With no `patches`, a program takes no images.
struct ImageFormat {
  uint64_t patches = 0;
  uint32_t patchSize = 1, mergeSize = 1;
  int32_t imageToken = -1;
  std::vector<uint8_t> rowSteps, columnSteps;

  uint64_t positionAxes() const { return rowSteps.size(); }
  uint64_t patchesPerCell() const { return uint64_t{mergeSize} * mergeSize; }
  uint64_t valuesPerPatch() const { return uint64_t{3} * patchSize * patchSize; }
};

ImageFormat imageFormatOf(const schema::Artifact &artifact);

/// One sample's stored images, back to back.
using StoredImages = std::span<const std::byte>;

/// Checks that the images are whole and of this format, and that `tokens` has a run of image tokens
/// for each, and no other. Throws InputError, whose message goes on from the sample's name.
void checkImages(StoredImages images, std::span<const int32_t> tokens, const ImageFormat &format);

/// How many of checked `tokens` a sample keeps if it may have at most `most`: no image is cut.
uint64_t lengthWithWholeImages(StoredImages images, std::span<const int32_t> tokens, uint64_t most,
                               const ImageFormat &format);

uint64_t patchesFor(std::span<const int32_t> tokens, const ImageFormat &format);

/// A sequence's images, and where its tokens stand among them. Only construction allocates.
class SequenceImages {
public:
  SequenceImages(const ImageFormat &format, uint64_t length);

  /// Leaves only text, at its places in the sequence.
  void clear();
  /// Adds a checked sample that begins at token `first`, and whose patches fit. `tokens`
  /// may stop between two of its images. All later tokens go on from it, as text.
  void add(StoredImages images, std::span<const int32_t> tokens, uint64_t first);

  uint64_t positionAxes() const { return format.positionAxes(); }
  uint64_t usedPatches() const { return usedCells * format.patchesPerCell(); }

  // The inputs of these names. The spans of the patches that are not used mean nothing.
  std::vector<float> patches;
  std::vector<int32_t> patchPlaces, patchSpans, cellTokens, tokenCells, gridPositions;

private:
  /// Returns its greatest coordinate.
  int64_t placeToken(uint64_t token, int64_t start, int64_t row = 0, int64_t column = 0);

  ImageFormat format;
  uint64_t usedCells = 0;
};

} // namespace lfc::runtime
