#pragma once

#include "dialects/graph/MicroBatch.h"

namespace lfc::passes {

/// In generating, the next tokens of each sequence. A prompt's chunks lie end to end, so that they
/// cost their own tokens, and get a row each only for the ops that keep a state for each sequence.
class Chunks {
public:
  /// `tokens` is any [rows, length, ...] of the task.
  Chunks(graph::GraphBuilder &b, mlir::Value tokens)
      : batch(b, graph::shapeOf(tokens)[0], graph::shapeOf(tokens)[1]),
        rows(batch.isEndToEnd() ? batch.slots() : graph::shapeOf(tokens)[0]),
        width(graph::shapeOf(tokens)[0] * graph::shapeOf(tokens)[1] / rows),
        starts(b.input("chunk_starts", rows, b.getI32Type())),
        lengths(b.input("chunk_lengths", rows, b.getI32Type())) {}

  /// From the task's tokens to [rows, width, ...]. What follows a chunk repeats some real token.
  graph::Tensor byRow(graph::Tensor x) const {
    graph::GraphBuilder &b = x.getBuilder();
    return batch.isEndToEnd() ? moved(x, b.input("chunk_tokens", {rows, width}, b.getI32Type()))
                              : x;
  }
  graph::Tensor byToken(graph::Tensor x) const {
    return batch.isEndToEnd() ? moved(x, batch.tokenInput("token_places")) : x;
  }

  const graph::MicroBatch batch;
  const int64_t rows, width;
  /// [rows]: the position of each chunk's first token, and how many it has.
  const graph::Tensor starts, lengths;

private:
  static graph::Tensor moved(graph::Tensor x, graph::Tensor sources) {
    graph::Shape shape(sources.shape());
    llvm::append_range(shape, x.shape().drop_front(2));
    int64_t tokens = graph::rowsBefore(x.shape(), 2);
    return rowsAt(x.reshape({tokens, graph::typeOf(x).getNumElements() / tokens}), sources)
        .reshape(shape);
  }
};

} // namespace lfc::passes
