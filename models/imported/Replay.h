// A trace is what the PyTorch front end (tools/python/lfc/frontend) makes of a model's body or of a
// loss: a JSON list of nodes, each after its `inputs`, which are places in that list. The last node
// is the result.
//
// A trace is written for one token. A node that is `per_token` has a tensor of its `shape` for each
// token, and no op can name the batch or the sequence. So tokens cannot meet outside the whole ops,
// and one trace serves every task and micro-batch. All numbers are f32, indices too.
//
// The primitives, with their attributes:
//   constant{value}, table{values}, iota
//   broadcast{dims}, reshape, split{dim, sizes}, part{index}, concat{dim}, reduce{kind, dims}
//   the elementwise ops that Replay.cpp lists

#pragma once

#include "dialects/graph/GraphBuilder.h"

#include <nlohmann/json.hpp>

namespace lfc::models {

using graph::Tensor;

/// Writes a trace out for many tokens.
class Replay {
public:
  /// `tokens` are the leading dimensions of a node that is `per_token`.
  Replay(graph::GraphBuilder &builder, llvm::ArrayRef<int64_t> tokens)
      : builder(builder), tokens(tokens) {}
  virtual ~Replay() = default;

  Tensor run(const nlohmann::json &nodes);

protected:
  virtual void enter(const nlohmann::json & /*node*/) {}
  /// For an op that is no primitive.
  virtual Tensor other(const nlohmann::json &node, llvm::ArrayRef<Tensor> inputs) = 0;

private:
  graph::Shape shapeOf(const nlohmann::json &node) const;
  Tensor primitive(const nlohmann::json &node, llvm::ArrayRef<Tensor> inputs, bool isInputPerToken);
  int64_t leadingRank(const nlohmann::json &node) const;

  graph::GraphBuilder &builder;
  graph::Shape tokens;
};

} // namespace lfc::models
