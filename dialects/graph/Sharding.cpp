#include "dialects/graph/Sharding.h"

using namespace mlir;

namespace lfc::graph {

Axes unionOf(ArrayRef<int64_t> first, ArrayRef<int64_t> second) {
  Axes both = without(first, second);
  llvm::append_range(both, second);
  llvm::sort(both);
  return both;
}

Axes without(ArrayRef<int64_t> axes, ArrayRef<int64_t> removed) {
  Axes left = llvm::filter_to_vector<4>(
      axes, [&](int64_t axis) { return !llvm::is_contained(removed, axis); });
  llvm::sort(left);
  return left;
}

Axes Sharding::cutting() const {
  Axes all;
  for (const Axes &axes : dimensions)
    all = unionOf(all, axes);
  return all;
}

DimMapping ShardingRule::factor(int64_t size, std::optional<Axes> fixed) {
  factors.push_back({size, std::move(fixed)});
  return {static_cast<unsigned>(factors.size() - 1)};
}

TensorMapping ShardingRule::freely(Value value, const std::optional<Axes> &fixed) {
  return {
      llvm::map_to_vector<4>(shapeOf(value), [&](int64_t size) { return factor(size, fixed); })};
}

/// Query heads are KV heads times the queries of each, so ranks that share a KV head sum its
/// gradient. The axes that cannot go to the KV heads go to the queries.
std::array<TensorMapping, 3> ShardingRule::groupedHeads(Value query, Value key) {
  ArrayRef<int64_t> shape = shapeOf(query);
  int64_t kvHeads = shapeOf(key)[2];
  Axes outer = mesh.attentionHeads(), inner;
  for (; kvHeads % mesh.sizeOf(outer) != 0; outer.pop_back())
    inner.insert(inner.begin(), outer.back());
  DimMapping batch = factor(shape[0]), sequence = factor(shape[1], mesh.ring());
  DimMapping kv = factor(kvHeads, outer);
  DimMapping heads = {kv.front(), factor(shape[2] / kvHeads, inner).front()};
  return {
      {{{batch, sequence, heads, {}}}, {{batch, sequence, kv, {}}}, {{batch, heads, sequence}}}};
}

std::array<DimMapping, 2> ShardingRule::queriesAndKeys(int64_t queries) {
  if (mesh.ring().empty())
    return {factor(queries), DimMapping()};
  DimMapping both = factor(queries, mesh.ring());
  return {both, both};
}

std::array<TensorMapping, 3> ShardingRule::lookUp(Value table, Value ids) {
  scatters = true;
  TensorMapping entries = freely(table), tokens = freely(ids), rows = tokens;
  rows.dimensions.push_back(entries.dimensions.back());
  return {entries, tokens, rows};
}

void populateElementwiseRule(Operation *op, ShardingRule &rule) {
  TensorMapping all = rule.freely(op->getResult(0));
  rule.operands.assign(op->getNumOperands(), all);
  rule.results.assign(op->getNumResults(), all);
}

} // namespace lfc::graph
