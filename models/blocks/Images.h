// What vision towers share. `Vision` in Artifact.fbs says how a sequence's images are laid out.

#pragma once

#include "models/blocks/Rotary.h"

namespace lfc::models {

/// [batch, patches, words].
Tensor patchInput(ModelBuilder &b, llvm::StringRef name, int64_t patches, int64_t words,
                  mlir::Type element);

/// The patches that a sequence has room for: the recipe's `data.patch_budget`, or what `auto` comes
/// to. It is 0 where the task takes no images.
int64_t patchBudget(const ModelBuilder &b, int64_t mergeSize);

/// A micro-batch's patches.
class Patches {
public:
  Patches(ModelBuilder &b, const ImageFormat &format);

  /// [batch, patches, width], from a convolution whose stride is its size.
  Tensor embed(const std::string &name, int64_t width, double stddev) const;
  /// Likewise, from a learned square of `side` positions, stretched bilinearly over each image so
  /// that their corners meet.
  Tensor embedPositions(const std::string &name, int64_t side, int64_t width, double stddev) const;
  /// Half the frequencies follow a patch's row, and half its column.
  Rotary rotary(int64_t headSize, double theta) const;

private:
  ModelBuilder &b;
  ImageFormat format;
  Tensor rows, columns, heights, widths;
};

/// Each token's time, row and column.
llvm::SmallVector<Tensor, 3> gridPositions(ModelBuilder &b);

/// `embedded`, with its row of `cells` for each token that stands for one. In generating, `cells`
/// is null: they come from the host, which kept them from `encode`.
Tensor placeCells(ModelBuilder &b, Tensor embedded, Tensor cells, int64_t patchesPerCell);

} // namespace lfc::models
