// What vision towers share. `Vision` in Artifact.fbs says how a sequence's images are laid out.

#pragma once

#include "models/blocks/Decoder.h"
#include "models/blocks/Rotary.h"

namespace lfc::models {

/// [batch, patches, words].
Tensor patchInput(ModelBuilder &b, llvm::StringRef name, int64_t patches, int64_t words,
                  mlir::Type element);

/// With the family's defaults, and no `width` yet. A sequence has room for the recipe's
/// `data.patch_budget`, where `auto` is none unless the model takes images `byDefault`.
ImageFormat readImageFormat(const ModelBuilder &b, Config &outer, int64_t patchSize,
                            int64_t imageToken, bool byDefault);

/// A micro-batch's patches.
class Patches {
public:
  Patches(ModelBuilder &b, const ImageFormat &format);

  /// [batch, patches, width], from a convolution whose stride is its size. One that also spans
  /// `frames` of a video sees an image in each.
  Tensor embed(const std::string &name, int64_t width, double stddev,
               std::optional<int64_t> frames = std::nullopt) const;
  /// Likewise, from a learned square of `side` positions, stretched bilinearly over each image. The
  /// centres of the corners' patches meet those of the corners' positions, or else the edges meet.
  Tensor embedPositions(const std::string &name, int64_t side, int64_t width, double stddev,
                        bool alignsCorners) const;
  /// Half the frequencies follow a patch's row, and half its column.
  Rotary rotary(int64_t headSize, double theta) const;

private:
  ModelBuilder &b;
  ImageFormat format;
  Tensor rows, columns, heights, widths;
};

/// Each token's time, row and column.
llvm::SmallVector<Tensor, 3> gridPositions(ModelBuilder &b);

/// [batch, patches, width] as [batch, cells, the widths of a cell's patches].
Tensor joinCells(Tensor x, const ImageFormat &format);
/// From that to [batch, cells, width], by an MLP whose layers are `name` with 1 and 2 after it.
Tensor projectCells(ModelBuilder &b, const std::string &name, Tensor x, int64_t width,
                    double stddev);

/// What a tower makes of the cells, each [batch, cells, hidden]. The first takes the place of their
/// tokens' embeddings, and the others are added after the decoder's first layers.
using Features = llvm::SmallVector<Tensor, 4>;

/// Gives the decoder its images. It comes before any of that one's blocks. Generating runs the
/// tower in a task of its own: there the result is that task's, and otherwise it is null.
Tensor addTower(LayerStack &stack, Decoder &decoder, const ImageFormat &format,
                llvm::function_ref<Features()> runTower);

} // namespace lfc::models
