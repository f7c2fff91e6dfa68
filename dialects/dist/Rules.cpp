#include "dialects/dist/Rules.h"

#include "dialects/graph/Fusion.h"

#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"

#include <numeric>

using namespace mlir;
using namespace lfc::graph;

namespace lfc::dist {
namespace {

using Use = Rule::Use;
using Dimension = SmallVector<unsigned, 2>;

/// Writes one op's rule.
class RuleWriter : public Rule {
public:
  explicit RuleWriter(const Mesh &mesh) : mesh(mesh) {}

  void elementwise(Operation *op) {
    Use all = freely(op->getResult(0));
    operands.assign(op->getNumOperands(), all);
    results = {all};
    isLinear =
        isa<arith::AddFOp, arith::SubFOp, arith::NegFOp, arith::ExtFOp, arith::TruncFOp, CopyOp>(
            op) ||
        matchPattern(op, m_AnyZeroFloat());
  }

  void write(RandomOp op) {
    operands = {wholly(op.getState())};
    results = {freely(op)};
  }

  void write(RandomAtOp op) {
    results = {freely(op)};
    operands = {wholly(op.getState()), results[0], results[0]};
  }

  void write(TableOp op) { results = {wholly(op)}; }

  /// The host gives each replica its own rows, and all of any other dimension.
  void write(InputOp op) {
    results = {wholly(op)};
    if (op.getAxes())
      for (auto [name, factor] :
           llvm::zip_equal(op.getAxes()->getAsValueRange<StringAttr>(), factors))
        if (name == "batch")
          factor.fixed = mesh.axesFor(name);
  }

  void write(BoundaryOp op) {
    operands = results = {wholly(op)};
    for (auto [factor, axes] : llvm::zip_equal(factors, mesh.shardingFor(op.getAxes()).dimensions))
      factor.fixed = axes;
  }

  void write(BroadcastOp op) {
    results = {freely(op)};
    operands.emplace_back();
    for (int64_t dimension : op.getDimensions())
      operands[0].dimensions.push_back(results[0].dimensions[dimension]);
  }

  /// Peels common factors off the fronts of both shapes. From where they have none, nothing is cut.
  void write(ReshapeOp op) {
    isLinear = true;
    Shape from(shapeOf(op.getInput())), to(shapeOf(op));
    operands = {{SmallVector<Dimension, 4>(from.size())}};
    results = {{SmallVector<Dimension, 4>(to.size())}};
    for (size_t i = 0, j = 0; i < from.size() && j < to.size();) {
      if (from[i] == 1 || to[j] == 1) {
        ++(from[i] == 1 ? i : j);
        continue;
      }
      int64_t common = std::gcd(from[i], to[j]);
      if (common == 1)
        break;
      unsigned shared = factor(common).front();
      operands[0].dimensions[i].push_back(shared);
      results[0].dimensions[j].push_back(shared);
      from[i] /= common;
      to[j] /= common;
    }
  }

  void write(SplitOp op) {
    parts(op.getInput(), op.getParts(), op.getDimension(), operands, results);
  }
  void write(ConcatOp op) { parts(op, op.getParts(), op.getDimension(), results, operands); }

  void write(ReduceOp op) {
    isLinear = op.getKind() == ReduceKind::Sum;
    operands = results = {freely(op.getInput())};
    for (int64_t dimension : llvm::reverse(op.getDimensions())) {
      results[0].dimensions.erase(&results[0].dimensions[dimension]);
      if (!isLinear)
        factors[dimension].fixed = Axes();
    }
  }

  /// Ranks may share even the summed dimension: the op itself fetches what comes before their part.
  void write(PrefixSumOp op) { operands = results = {freely(op)}; }

  /// Leading dimensions pair off one by one. Where they do not, they cannot be cut.
  void write(MatmulOp op) {
    scatters = true;
    Use lhs = freely(op.getLhs()), rhs = freely(op.getRhs()), result = freely(op);
    auto rows = [](Use &use) { return MutableArrayRef(use.dimensions).drop_back(); };
    auto columns = [](Use &use) { return MutableArrayRef(use.dimensions).take_back(); };
    bool left = op.getTransposeLhs(), right = op.getTransposeRhs();
    pair(left ? rows(lhs) : columns(lhs), right ? columns(rhs) : rows(rhs));
    pair(left ? columns(lhs) : rows(lhs), rows(result));
    pair(right ? rows(rhs) : columns(rhs), columns(result));
    operands = {lhs, rhs};
    if (op.getBias())
      operands.push_back({{result.dimensions.back()}, true});
    if (op.getInit())
      operands.push_back({result.dimensions, true});
    results = {result};
  }

  /// A gradient that is multiplied by a weight may stay an unfinished sum.
  void write(BatchMatmulOp op) {
    Use result = freely(op);
    Dimension depth = factor(shapeOf(op.getLhs())[op.getTransposeLhs() ? 1 : 2]);
    operands = results = {result};
    operands.push_back(result);
    operands[0].dimensions[2] = operands[1].dimensions[1] = depth;
    for (auto [use, value, transposed] : llvm::zip(
             operands, op.getOperands(), std::array{op.getTransposeLhs(), op.getTransposeRhs()})) {
      if (transposed)
        std::swap(use.dimensions[1], use.dimensions[2]);
      use.isCoefficient = sourceOf(value) && sourceOf(value).getDefiningOp<WeightOp>();
    }
    isLinear = !op.getAddend() && operands[0].isCoefficient != operands[1].isCoefficient;
    if (op.getAddend())
      operands.push_back({result.dimensions, true});
  }

  void write(AttentionOp op) {
    auto [query, key, lse] = attention(op.getQuery(), op.getKey());
    operands = {query, key, key};
    results = {query, lse};
    results[0].returnsTo = 0;
    masks(op);
  }

  void write(AttentionGradOp op) {
    auto [query, key, lse] = attention(op.getQuery(), op.getKey());
    operands = {query, key, key, query, lse, query};
    results = {query, key, key};
    for (auto [number, result] : llvm::enumerate(results))
      result.returnsTo = number;
    masks(op);
  }

  void write(ConvolutionOp op) {
    auto [input, weight, positions] = convolution(op.getInput());
    operands = {input, weight, positions};
    operands.truncate(op->getNumOperands());
    results = {input};
    results[0].returnsTo = 0;
  }

  void write(ConvolutionGradOp op) {
    auto [input, weight, positions] = convolution(op.getInput());
    operands = {input, weight, input, positions};
    operands.truncate(op->getNumOperands());
    results = {input, weight};
    results[0].returnsTo = 0;
  }

  void write(ScanOp op) {
    auto [key, value, decay, positions] = scan(op.getKey(), op.getValue());
    operands = {key, key, value, decay};
    results = {value};
    results[0].returnsTo = 2;
    if (op.getPositions())
      operands.push_back(positions);
    if (op.getState()) {
      operands.push_back({{value.dimensions[0], value.dimensions[2], {}, {}}});
      results.push_back(operands.back());
    }
  }

  void write(ScanGradOp op) {
    auto [key, value, decay, positions] = scan(op.getKey(), op.getValue());
    operands = {key, key, value, decay, value, positions};
    operands.truncate(op->getNumOperands());
    results = {key, key, value, decay};
    for (auto [number, result] : llvm::enumerate(results))
      result.returnsTo = number;
  }

  void write(EmbeddingOp op) {
    auto [table, ids, rows] = lookUp(op.getTable(), op.getIds());
    operands = {table, ids};
    results = {rows};
  }

  void write(ScatterAddOp op) {
    auto [table, ids, rows] = lookUp(op.getInit(), op.getIds());
    operands = {{table.dimensions, true}, ids, rows};
    results = {table};
  }

  /// Any place may take any vector, so a rank needs all of its samples' vectors.
  void write(MoveRowsOp op) {
    Use result = freely(op);
    auto [batch, places, width] =
        std::tie(result.dimensions[0], result.dimensions[1], result.dimensions[2]);
    operands = {Use{{batch, {}, width}}, Use{{batch, places}}, Use{{batch, {}}}};
    results = {result};
  }

  void write(LogitsOp op) {
    Use hidden = freely(op.getHidden());
    hidden.dimensions.back().clear();
    operands = {hidden, Use{{factor(shapeOf(op.getWeight())[0]), {}}}};
    results = {{.dimensions = hidden.dimensions, .isFinished = true}};
    headOthers(op);
  }

  void write(LossHeadOp op) {
    auto [weight, targets, hidden] = lossHead(op.getWeight(), op.getTargets());
    operands = {hidden, weight, targets};
    results = {{.dimensions = targets.dimensions, .isFinished = true}};
    headOthers(op);
  }

  void write(LossHeadGradOp op) {
    auto [weight, targets, hidden] = lossHead(op.getWeight(), op.getTargets());
    operands = {hidden, weight, targets, targets};
    results = {hidden, weight};
    llvm::append_range(results, headOthers(op));
  }

  void write(ExpertsOp op) {
    experts(op);
    results = {operands[0]};
  }

  void write(ExpertsGradOp op) {
    experts(op);
    results = operands;
    results.erase(&results[1]);
    operands.push_back(operands[0]);
  }

private:
  /// Ranks may share the tokens, the experts and their width. The axes that cut the experts cut the
  /// tokens too, and along those the op itself takes each token to its experts.
  template <typename Op>
  void experts(Op op) {
    scatters = true;
    Use tokens = freely(op.getHidden());
    tokens.dimensions.back().clear();
    Axes sharing = mesh.axesFor("experts");
    if (!sharing.empty())
      for (auto [dimension, name] : llvm::zip(ArrayRef(tokens.dimensions).drop_back(),
                                              std::array{"batch", "routed_sequence"}))
        factors[dimension.front()].fixed = mesh.axesFor(name);
    Dimension all = factor(shapeOf(op.getDown()).front(), sharing);
    Dimension width = factor(shapeOf(op.getDown()).back());
    operands = {tokens, tokens, tokens, Use{{all, {}, width, {}}}, Use{{all, {}, width}}};
    if (op.getAdaptsGateUp())
      operands.append({Use{{all, {}, {}, {}}}, operands[3]});
    if (operands.size() < 5 + op.getAdapters().size())
      operands.append({operands[4], Use{{all, {}, {}}}});
  }

  Dimension factor(int64_t size, std::optional<Axes> fixed = std::nullopt) {
    factors.push_back({size, std::move(fixed)});
    return {static_cast<unsigned>(factors.size() - 1)};
  }

  /// A new factor for each dimension of `value`.
  Use freely(Value value, const std::optional<Axes> &fixed = std::nullopt) {
    return {
        llvm::map_to_vector<4>(shapeOf(value), [&](int64_t size) { return factor(size, fixed); })};
  }
  Use wholly(Value value) { return freely(value, Axes()); }

  /// An attention's other operands are whole, but that spans go with their rows.
  template <typename Op>
  void masks(Op op) {
    for (Value operand : op->getOperands().drop_front(operands.size()))
      operands.push_back(wholly(operand));
    if (op.getSpans())
      operands.back().dimensions[0] = operands[0].dimensions[0];
  }

  void pair(MutableArrayRef<Dimension> first, MutableArrayRef<Dimension> second) {
    bool alike = llvm::equal(first, second, [&](const Dimension &a, const Dimension &b) {
      return factors[a.front()].size == factors[b.front()].size;
    });
    if (alike)
      llvm::copy(first, second.begin());
    else
      for (const Dimension &dimension : llvm::concat<Dimension>(first, second))
        factors[dimension.front()].fixed = Axes();
  }

  void parts(Value whole, ValueRange pieces, int64_t along, SmallVectorImpl<Use> &ofWhole,
             SmallVectorImpl<Use> &ofPieces) {
    Use all = freely(whole);
    all.dimensions[along].clear();
    ofWhole.push_back(all);
    ofPieces.assign(pieces.size(), all);
  }

  /// Query heads are KV heads times the queries of each, so ranks that share a KV head sum its
  /// gradient. The axes that cannot go to the KV heads go to the queries.
  std::array<Use, 3> attention(Value query, Value key) {
    ArrayRef<int64_t> shape = shapeOf(query);
    int64_t kvHeads = shapeOf(key)[2];
    Axes outer = mesh.attentionHeads(), inner;
    for (; kvHeads % mesh.sizeOf(outer) != 0; outer.pop_back())
      inner.insert(inner.begin(), outer.back());
    Dimension batch = factor(shape[0]), sequence = factor(shape[1], mesh.ring());
    Dimension kv = factor(kvHeads, outer);
    Dimension heads = {kv.front(), factor(shape[2] / kvHeads, inner).front()};
    return {
        {{{batch, sequence, heads, {}}}, {{batch, sequence, kv, {}}}, {{batch, heads, sequence}}}};
  }

  /// A rank has whole rows, and the channels that its heads of a scan will need.
  std::array<Use, 3> convolution(Value input) {
    Dimension batch = factor(shapeOf(input)[0]);
    Dimension channels = factor(shapeOf(input)[2], mesh.attentionHeads());
    return {{{{batch, {}, channels}}, {{channels, {}, {}}}, {{batch, {}}}}};
  }

  /// Heads share a group as those of an attention share a KV head. A rank has whole rows.
  std::array<Use, 4> scan(Value key, Value value) {
    auto [ofHeads, ofGroups, lse] = attention(value, key);
    factors[ofHeads.dimensions[1].front()].fixed = Axes();
    Use decay = ofHeads;
    decay.dimensions.pop_back();
    return {ofGroups, ofHeads, decay, Use{{ofHeads.dimensions[0], {}}}};
  }

  std::array<Use, 3> lookUp(Value table, Value ids) {
    scatters = true;
    Use entries = freely(table), tokens = freely(ids), rows = tokens;
    rows.dimensions.push_back(entries.dimensions.back());
    return {entries, tokens, rows};
  }

  /// A bias goes with the weight's rows, and an adapter's factors with the two that they are like.
  template <typename Op>
  SmallVector<Use> headOthers(Op op) {
    SmallVector<Use> others;
    if (op.getBias())
      others.push_back({{operands[1].dimensions[0]}});
    if (!op.getAdapter().empty())
      for (const Use &like : ArrayRef(operands).take_front(2)) {
        others.push_back(like);
        others.back().dimensions.back().clear();
      }
    llvm::append_range(operands, others);
    return others;
  }

  /// A softmax needs finished logits, so the hidden dimension stays whole.
  std::array<Use, 3> lossHead(Value weight, Value targets) {
    std::array<Use, 3> uses = lookUp(weight, targets);
    factors[uses[0].dimensions.back().front()].fixed = Axes();
    return uses;
  }

  const Mesh &mesh;
};

} // namespace

std::optional<Rule> ruleOf(Operation *op, const Mesh &mesh) {
  RuleWriter rule(mesh);
  if (op->hasTrait<OpTrait::Elementwise>() || isa<arith::ConstantOp, IotaOp>(op)) {
    rule.elementwise(op);
    return std::move(rule);
  }
  return TypeSwitch<Operation *, std::optional<Rule>>(op)
      .Case<RandomOp, RandomAtOp, TableOp, InputOp, BoundaryOp, BroadcastOp, ReshapeOp, SplitOp,
            ConcatOp, ReduceOp, PrefixSumOp, MatmulOp, BatchMatmulOp, AttentionOp, AttentionGradOp,
            EmbeddingOp, MoveRowsOp, LogitsOp, ScatterAddOp, LossHeadOp, LossHeadGradOp, ExpertsOp,
            ExpertsGradOp, ConvolutionOp, ConvolutionGradOp, ScanOp, ScanGradOp>(
          [&](auto known) -> Rule {
            rule.write(known);
            return std::move(rule);
          })
      .Default(std::nullopt);
}

} // namespace lfc::dist
