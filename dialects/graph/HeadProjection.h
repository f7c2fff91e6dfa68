#pragma once

#include "dialects/graph/Activations.h"

namespace lfc::graph {

/// The way from hidden states to logits and back, a chunk at a time.
class HeadProjection {
public:
  template <typename Op>
  HeadProjection(GraphBuilder &b, Op op)
      : HeadProjection(b(op.getWeight()), b(op.getBias()), op.getSettingsAttr()) {
    if (!op.getAdapter().empty())
      up = b(op.getAdapter()[1]);
  }

  HeadProjection(Tensor weight, Tensor bias, HeadAttr settings) : weight(weight), bias(bias) {
    if (settings && settings.getSoftcap())
      cap = settings.getSoftcap().getValueAsDouble();
    // The columns of the logits are scaled, which spares a copy of the weight.
    if (settings && settings.getUnitRows())
      inverseLengths = atLeast((weight.widened() * weight.widened()).rowSum(), 1e-24)
                           .apply<mlir::math::RsqrtOp>();
  }

  /// `rows` has the hidden states, and then any adapter's first matmul. The result is f32, from a
  /// matmul of `element`, by default the weight's.
  Tensor forward(llvm::ArrayRef<Tensor> rows, mlir::Type element = nullptr) {
    MatmulOptions options{.transposeRhs = true, .element = element};
    if (up)
      options.init = matmul(rows[1], up, options);
    Tensor logits = matmul(rows[0], weight, options).widened();
    if (inverseLengths)
      logits = logits * inverseLengths.forEachRow(logits.shape());
    if (bias)
      logits = logits + bias.widened().forEachRow(logits.shape());
    if (cap == 0)
      return logits;
    capped = shareOfCap(logits, cap);
    return capped * cap;
  }

  /// Follows the same chunk's `forward`, and returns the gradients of its `rows`.
  llvm::SmallVector<Tensor, 2> backward(llvm::ArrayRef<Tensor> rows, Tensor g) {
    if (cap != 0)
      g = g * (1 - capped * capped);
    if (bias) {
      Tensor sums = g.reduce(ReduceKind::Sum, llvm::to_vector(llvm::seq(g.rank() - 1)));
      dBias = dBias ? dBias + sums : sums;
    }
    if (inverseLengths)
      g = g * inverseLengths.forEachRow(g.shape());
    g = g.to(weight.element());
    mlir::Type f32 = weight.getBuilder().getF32Type();
    llvm::SmallVector<Tensor, 2> dRows = {matmul(g, weight)};
    dWeight = matmul(g, rows[0], {.transposeLhs = true, .init = dWeight, .element = f32});
    if (up) {
      dRows.push_back(matmul(g, up));
      dUp = matmul(g, rows[1], {.transposeLhs = true, .init = dUp, .element = f32});
    }
    return dRows;
  }

  /// As `graph.loss_head_grad` gives them, from those of all chunks' rows.
  llvm::SmallVector<mlir::Value> gradients(llvm::ArrayRef<Tensor> dRows) const {
    llvm::SmallVector<mlir::Value> all = {dRows[0], dWeight};
    if (inverseLengths) { // a row's length has no effect
      Tensor along = (dWeight * weight.widened()).rowSum() * inverseLengths * inverseLengths;
      all[1] = dWeight - weight.widened() * along.alongRows(weight.shape()[1]);
    }
    if (bias)
      all.push_back(dBias);
    if (up)
      all.append({dRows[1], dUp});
    return all;
  }

private:
  Tensor weight, bias, up, inverseLengths, capped, dWeight, dBias, dUp;
  double cap = 0;
};

/// The operands that have a row for each token.
template <typename Op>
llvm::SmallVector<Tensor, 2> rowsOfHead(GraphBuilder &b, Op op) {
  llvm::SmallVector<Tensor, 2> rows = {b(op.getHidden())};
  if (!op.getAdapter().empty())
    rows.push_back(b(op.getAdapter()[0]));
  return rows;
}

} // namespace lfc::graph
