// The ops that gather or scatter rows: `graph.embedding`, `scatter_add`, `scatter` and `move_rows`.

#include "dialects/graph/Fusion.h"
#include "dialects/graph/ReverseSweep.h"
#include "dialects/graph/Sharding.h"

using namespace mlir;

namespace lfc::graph {
namespace {

/// Each id's row in this rank's part of a table; the count of rows for one that lies elsewhere.
Tensor ownRows(const DeviceMesh &mesh, Value table, Tensor ids) {
  Tensor position = mesh.position(ids.getBuilder(), mesh.shardingOf(table).dimensions[0]);
  Tensor rows = ids.filled(shapeOf(table)[0]);
  Tensor row = ids - position * static_cast<double>(shapeOf(table)[0]);
  return select(less(row, row.filled(0)), rows, select(less(row, rows), row, rows));
}

/// The table's row for each id that `isValid`, and zeros for the others.
Tensor validRowsAt(Tensor table, Tensor ids, Tensor isValid) {
  Tensor found = rowsAt(table, keepWhere(isValid, ids));
  return zeroUnless(isValid.alongRows(found.shape().back()), found);
}

/// A loss head's results stay f32 wherever they are moved.
bool movesLosses(MoveRowsOp op) {
  Value source = sourceOf(op.getInput());
  return source && source.getDefiningOp<LossHeadOp>();
}

} // namespace

LogicalResult verifyLookUp(Operation *op, Value table, Value ids, Value rows) {
  Shape expected(shapeOf(ids));
  expected.push_back(columnsOf(shapeOf(table)));
  if (typeOf(table).getRank() != 2 || shapeOf(rows) != ArrayRef(expected))
    return op->emitOpError() << "needs a row of " << table.getType() << " for each of "
                             << ids.getType() << ", but has " << rows.getType();
  return success();
}

LogicalResult EmbeddingOp::verify() {
  return verifyLookUp(*this, getTable(), getIds(), getResult());
}

bool EmbeddingOp::takesBf16(OpOperand & /*operand*/) { return !getExact(); }
bool EmbeddingOp::givesBf16(OpResult /*result*/) { return !getExact(); }

Cost EmbeddingOp::getCost() {
  return {.gathered = static_cast<double>(getType().getNumElements())};
}

void EmbeddingOp::differentiate(ReverseSweep &sweep) {
  Tensor g = sweep.gradientOf(getResult());
  GraphBuilder &b = sweep.builder;
  sweep.flush();
  sweep.add(getTable(), [&] {
    Tensor zeros = b.constant(getTable().getType().clone(b.getF32Type()), 0);
    return b(ScatterAddOp::create(b, zeros.getType(), zeros, getIds(), g, getPaddingIdAttr()));
  });
}

void EmbeddingOp::populateShardingRule(ShardingRule &rule) {
  auto [table, ids, rows] = rule.lookUp(getTable(), getIds());
  rule.operands = {table, ids};
  rule.results = {rows};
}

Value EmbeddingOp::localize(GraphBuilder &b, const DeviceMesh &mesh) {
  if (mesh.shardingOf(getTable()).dimensions[0].empty())
    return nullptr;
  Tensor row = ownRows(mesh, getTable(), b(getIds()));
  return validRowsAt(b(getTable()), row, less(row, row.filled(shapeOf(getTable())[0])));
}

LogicalResult ScatterAddOp::verify() { return verifyLookUp(*this, getInit(), getIds(), getRows()); }

void ScatterAddOp::differentiate(ReverseSweep &sweep) {
  Tensor g = sweep.gradientOf(getResult()), ids = sweep.builder(getIds());
  sweep.add(getInit(), [&] { return g; });
  sweep.add(getRows(), [&] {
    if (!getSkippedId())
      return rowsAt(g, ids);
    Value skipped = ids.filled(*getSkippedId());
    return validRowsAt(g, ids,
                       sweep.builder(arith::CmpIOp::create(sweep.builder, arith::CmpIPredicate::ne,
                                                           ids, skipped)));
  });
}

void ScatterAddOp::populateShardingRule(ShardingRule &rule) {
  auto [table, ids, rows] = rule.lookUp(getInit(), getIds());
  rule.operands = {{table.dimensions, true}, ids, rows};
  rule.results = {table};
}

Value ScatterAddOp::localize(GraphBuilder &b, const DeviceMesh &mesh) {
  if (mesh.shardingOf(getInit()).dimensions[0].empty())
    return nullptr;
  int64_t elsewhere = shapeOf(getInit())[0];
  Tensor ids = b(getIds()), row = ownRows(mesh, getInit(), ids);
  if (getSkippedId())
    row = select(equal(ids, ids.filled(*getSkippedId())), row.filled(elsewhere), row);
  getIdsMutable().set(row);
  setSkippedId(elsewhere);
  return nullptr;
}

LogicalResult ScatterOp::verify() { return verifyLookUp(*this, getInit(), getIds(), getRows()); }

void ScatterOp::differentiate(ReverseSweep &sweep) {
  GraphBuilder &b = sweep.builder;
  Tensor g = sweep.gradientOf(getResult()), ids = b(getIds());
  sweep.add(getRows(), [&] { return validRowsAt(g, ids, less(ids.filled(-1), ids)); });
  sweep.add(getInit(),
            [&] { return b(ScatterOp::create(b, getType(), g, ids, b(getRows()).filled(0))); });
}

void ScatterOp::populateShardingRule(ShardingRule &rule) {
  rule.operands = {rule.wholly(getInit()), rule.wholly(getIds()), rule.wholly(getRows())};
  rule.results = {rule.operands[0]};
}

LogicalResult MoveRowsOp::verify() {
  ArrayRef<int64_t> input = shapeOf(getInput()), result = shapeOf(*this);
  if (input.size() != 3 || result.size() != 3 || input[0] != result[0] || input[2] != result[2] ||
      shapeOf(getSources()) != result.drop_back() || shapeOf(getTargets()) != input.drop_back())
    return emitOpError() << "needs a target for each vector of " << getInput().getType()
                         << ", and a source for each of " << getType();
  return success();
}

bool MoveRowsOp::takesBf16(OpOperand & /*operand*/) { return !movesLosses(*this); }
bool MoveRowsOp::givesBf16(OpResult /*result*/) { return !movesLosses(*this); }

void MoveRowsOp::differentiate(ReverseSweep &sweep) {
  Tensor g = sweep.gradientOf(getResult());
  sweep.add(getInput(), [&] {
    return sweep.builder(
        MoveRowsOp::create(sweep.builder, getInput().getType(), g, getTargets(), getSources()));
  });
}

/// Any place may take any vector, so a rank needs all of its samples' vectors.
void MoveRowsOp::populateShardingRule(ShardingRule &rule) {
  TensorMapping result = rule.freely(*this);
  auto [batch, places, width] =
      std::tie(result.dimensions[0], result.dimensions[1], result.dimensions[2]);
  rule.operands = {TensorMapping{{batch, {}, width}}, TensorMapping{{batch, places}},
                   TensorMapping{{batch, {}}}};
  rule.results = {result};
}

SmallVector<Value> MoveRowsOp::expand(GraphBuilder &b, const DeviceMesh & /*mesh*/) {
  Tensor input = b(getInput()), sources = b(getSources());
  int64_t count = input.shape()[1], width = input.shape()[2];
  Tensor rows = b.iota(sources.shape(), 0) * static_cast<double>(count) + atLeast(sources, 0);
  Tensor found = rowsAt(input.reshape({rowsOf(input.shape()), width}), rows).widened();
  Tensor isFilled = less(sources.filled(-1), sources).alongRows(width);
  return {keepWhere(isFilled, found).to(input.element())};
}

} // namespace lfc::graph
