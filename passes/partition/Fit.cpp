#include "passes/partition/Fit.h"

#include "passes/schedule/Schedule.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

#include <numeric>

using namespace mlir;
using namespace lfc::graph;
using llvm::formatv;

namespace lfc::passes {
namespace {

std::string conflictAmongKeys(const Parallelism &p) {
  if (p.tp % p.tpY != 0)
    return formatv("parallel.tp_y is {0}, but must divide parallel.tp, {1}", p.tpY, p.tp);
  if (p.cpWindow > 0 && p.cpMode != "ring")
    return formatv("parallel.cp_window is {0}, but parallel.cp_mode is {1}, which has no ring",
                   p.cpWindow, p.cpMode);
  if (p.cpWindow > 0 && p.cp % p.cpWindow != 0)
    return formatv("parallel.cp_window is {0}, but must divide parallel.cp, {1}", p.cpWindow, p.cp);
  if (int64_t ranks = p.dp * p.cp * p.tp; ranks % p.ep != 0)
    return formatv("parallel.ep is {0}, but must divide parallel.dp x cp x tp, {1}", p.ep, ranks);
  if (int64_t held = stageCount(p.schedule, 1, p.chunks); p.chunks != 1 && p.chunks != held)
    return formatv("parallel.chunks is {0}, but under parallel.schedule={1} a rank holds {2}",
                   p.chunks, p.schedule, held);
  return "";
}

std::string conflictOfStages(const Parallelism &p, const ModelSizes &model) {
  constexpr int64_t mostStages = 4096;
  int64_t stages = stageCount(p.schedule, p.pp, p.chunks);
  if (stages > mostStages)
    return formatv("parallel.pp and parallel.chunks make {0} stages, but there may be at most {1}",
                   stages, mostStages);
  if (p.layers.empty() && p.pp > model.layers + 2)
    return formatv(
        "parallel.pp is {0}, but the model has only {1} layers, an embedding and a head, "
        "so some ranks would hold nothing",
        p.pp, model.layers);
  if (!p.layers.empty() && std::ssize(p.layers) != stages)
    return formatv(
        "parallel.layers has {0} entries, but parallel.pp={1} makes {2} stages under {3}",
        p.layers.size(), p.pp, stages, p.schedule);
  if (!p.layers.empty() && llvm::sum_of(p.layers) != model.layers)
    return formatv("parallel.layers adds up to {0}, but the model has {1} layers",
                   llvm::sum_of(p.layers), model.layers);
  return "";
}

std::string conflictOfHeads(const Parallelism &p, int64_t heads, int64_t kvHeads) {
  // Those that share the heads, the outermost first.
  std::array<int64_t, 3> degrees = {p.tp / p.tpY, p.tpY, p.cpMode == "ulysses" ? p.cp : 1};
  int64_t total = p.tp * degrees.back();
  std::string setting =
      degrees.back() == 1 ? formatv("parallel.tp is {0}", total).str()
                          : formatv("parallel.tp x parallel.cp is {0} under ulysses", total).str();
  if (heads % total != 0)
    return formatv("{0}, but must divide the model's {1} attention heads", setting, heads);
  int64_t left = kvHeads;
  for (int64_t degree : degrees) {
    if (left % degree != 0 && degree % left != 0)
      return formatv("{0}, but must divide the model's {1} KV heads, or be a multiple of them{2}",
                     setting, kvHeads,
                     total % kvHeads == 0 ? ", in each of its factors one after another" : "");
    left /= std::gcd(left, degree);
  }
  return "";
}

std::string conflictOfRecurrences(const Parallelism &p, const ModelSizes &model) {
  int64_t total = p.tp * (p.cpMode == "ulysses" ? p.cp : 1);
  std::string setting =
      formatv("parallel.tp{0} is {1}", total > p.tp ? " x parallel.cp under ulysses" : "", total);
  for (auto [heads, groups, stateSize] : model.scans) {
    if (heads % total != 0)
      return formatv("{0}, but must divide the model's num_heads, {1}", setting, heads);
    if (groups * stateSize % total != 0)
      return formatv("{0}, but must divide the model's n_groups x state_size, {1}", setting,
                     groups * stateSize);
    if (!conflictOfHeads(p, heads, groups).empty())
      return formatv("{0}, but must divide the model's n_groups, {1}, or be a multiple of that",
                     setting, groups);
  }
  for (int64_t keyHeads : model.deltaRules)
    if (keyHeads % total != 0)
      return formatv("{0}, but must divide the {1} key heads of the model's linear attention",
                     setting, keyHeads);
  return "";
}

std::string conflictOfSizes(const Parallelism &p, const ModelSizes &model) {
  const char *columns = p.tpY > 1 ? "parallel.tp / parallel.tp_y" : "parallel.tp";
  int64_t withExperts = std::gcd(p.tp, p.ep);
  const char *widths = withExperts > 1 ? "what parallel.ep leaves of parallel.tp" : "parallel.tp";
  for (auto [name, setting, degree] : {std::tuple("intermediate", columns, p.tp / p.tpY),
                                       std::tuple("o_groups", columns, p.tp / p.tpY),
                                       std::tuple("expert_width", widths, p.tp / withExperts),
                                       std::tuple("hidden", "parallel.tp_y", p.tpY)})
    if (auto sizes = model.named.find(name); sizes != model.named.end())
      for (int64_t size : sizes->second)
        if (size % degree != 0)
          return formatv("{0} is {1}, but must divide the model's {2} size, {3}", setting, degree,
                         name, size);

  bool zigzag = p.cp > 1 && p.cpMode == "ring";
  if (int64_t pieces = p.cp * (zigzag ? 2 : 1); model.length % pieces != 0)
    return formatv("seq_length is {0}, but parallel.cp={1} cuts it into {2} equal pieces",
                   model.length, p.cp, pieces);
  if (zigzag && model.length < 2 * p.cp * model.halo)
    return formatv("seq_length is {0}, but parallel.cp={1} cuts it into {2} pieces, each of which "
                   "must have the {3} tokens that a convolution reaches back",
                   model.length, p.cp, 2 * p.cp, model.halo);
  if (p.sequence && model.length % (p.cp * p.tp) != 0)
    return formatv("seq_length is {0}, but parallel.sequence cuts it into {1} equal pieces",
                   model.length, p.cp * p.tp);
  return "";
}

std::string conflictOfImages(const Parallelism &p, const ModelSizes &model) {
  if (model.cells > 0 && p.cp > 1 && p.cpMode == "ring")
    return "parallel.cp_mode is ring, but attention within an image is not causal, and needs "
           "ulysses";
  if (int64_t pieces = p.cp * (p.sequence ? p.tp : 1); model.cells % pieces != 0)
    return formatv(
        "data.patch_budget makes {0} tokens, but the layout cuts them into {1} equal pieces",
        model.cells, pieces);
  return "";
}

std::string conflictOfDecoding(const Parallelism &p, const ModelSizes &model) {
  for (auto [key, degree] : {std::pair("pp", p.pp), {"cp", p.cp}})
    if (model.decodes && degree > 1)
      return formatv("parallel.{0} is {1}, but this task samples a token at a time, which only dp, "
                     "tp and ep can share",
                     key, degree);
  return "";
}

std::string conflictOfExperts(const Parallelism &p, const ModelSizes &model) {
  if (p.ep == 1)
    return "";
  if (model.experts == 0)
    return formatv("parallel.ep is {0}, but the model has no experts", p.ep);
  if (model.experts % p.ep != 0)
    return formatv("parallel.ep is {0}, but must divide the model's {1} experts", p.ep,
                   model.experts);
  int64_t pieces = p.cp * std::gcd(p.tp, p.ep);
  if (model.length % pieces != 0)
    return formatv("seq_length is {0}, but parallel.ep={1} cuts it into {2} equal pieces",
                   model.length, p.ep, pieces);
  constexpr int64_t mostRows = 1 << 24; // they are counted in f32
  int64_t rows = model.tokens / p.dp / pieces * std::min(p.ep * model.chosen, model.experts);
  if (rows > mostRows)
    return formatv("with parallel.ep={0}, a rank could be sent {1} rows at once, but {2} is the "
                   "most; a lower micro_batch_size would send fewer",
                   p.ep, rows, mostRows);
  return "";
}

std::vector<int64_t> divisorsOf(int64_t number) {
  std::vector<int64_t> divisors;
  for (int64_t low = 1; low * low <= number; ++low)
    if (number % low == 0) {
      divisors.push_back(low);
      if (low * low != number)
        divisors.push_back(number / low);
    }
  return divisors;
}

/// `wish` with other degrees, and with its other keys changed only as far as those need.
Parallelism withDegrees(Parallelism wish, int64_t dp, int64_t tp, int64_t pp, int64_t cp,
                        const ModelSizes &model) {
  std::tie(wish.dp, wish.tp, wish.pp, wish.cp) = std::tuple(dp, tp, pp, cp);
  wish.tpY = std::gcd(wish.tpY, tp);
  wish.ep = std::gcd(std::gcd(wish.ep, dp * cp * tp), std::max<int64_t>(1, model.experts));
  if (wish.cpMode != "ring" || (wish.cpWindow > 0 && cp % wish.cpWindow != 0))
    wish.cpWindow = 0;
  if (wish.schedule != "interleaved" && wish.chunks != stageCount(wish.schedule, 1, 1))
    wish.chunks = 1;
  if (!conflictOfStages(wish, model).empty())
    wish.layers.clear();
  wish.sequence &= tp == 1 || model.length % (cp * tp) == 0;
  return wish;
}

std::string overridesFrom(const Parallelism &from, const Parallelism &to) {
  std::vector<std::string> overrides;
  auto number = [&](StringRef key, int64_t Parallelism::*field) {
    if (from.*field != to.*field)
      overrides.push_back(
          formatv("parallel.{0}={1}", key, to.*field == 0 ? "none" : std::to_string(to.*field)));
  };
  number("dp", &Parallelism::dp);
  number("tp", &Parallelism::tp);
  number("tp_y", &Parallelism::tpY);
  number("pp", &Parallelism::pp);
  number("chunks", &Parallelism::chunks);
  number("cp", &Parallelism::cp);
  number("cp_window", &Parallelism::cpWindow);
  number("ep", &Parallelism::ep);
  if (from.sequence != to.sequence)
    overrides.emplace_back("parallel.sequence=false");
  if (from.layers != to.layers)
    overrides.emplace_back("parallel.layers=auto");
  return llvm::join(overrides, " ");
}

} // namespace

ModelSizes::ModelSizes(ModuleOp model) {
  model.walk([&](Operation *op) {
    layers = std::max(layers, layerOf(op).value_or(-1) + 1);
    if (auto attention = dyn_cast<AttentionOp>(op))
      heads.emplace(shapeOf(attention.getQuery())[2], shapeOf(attention.getKey())[2]);
    if (auto attention = dyn_cast<SparseAttentionOp>(op))
      heads.emplace(shapeOf(attention.getQuery())[2], shapeOf(attention.getQuery())[2]);
    if (auto linear = dyn_cast<BlockMatmulOp>(op))
      named["o_groups"].insert(shapeOf(linear.getInput())[2] / shapeOf(linear.getWeight())[1]);
    if (auto scan = dyn_cast<ScanOp>(op))
      scans.insert(
          {shapeOf(scan.getValue())[2], shapeOf(scan.getKey())[2], shapeOf(scan.getKey())[3]});
    if (auto rule = dyn_cast<DeltaRuleOp>(op))
      deltaRules.insert(shapeOf(rule.getKey())[2]);
    if (auto convolution = dyn_cast<ConvolutionOp>(op))
      halo = std::max(halo, shapeOf(convolution.getWeight()).back() - 1);
    decodes |= isa<func::FuncOp>(op) && generates(op);
    if (auto input = dyn_cast<InputOp>(op);
        input && input.getName() == "tokens" && (!generates(op) || tokens == 0)) {
      auto batch = op->getParentOp()->getAttrOfType<BatchAttr>(batchKey);
      length = shapeOf(input).back();
      if (batch && batch.getSlots() > 0)
        length = std::min(length, batch.getSequence());
      tokens = input.getType().getNumElements();
    }
    if (auto move = dyn_cast<MoveRowsOp>(op); move && !generates(op))
      cells = shapeOf(move.getInput())[1];
    if (auto mixture = dyn_cast<ExpertsOp>(op)) {
      experts = shapeOf(mixture.getDown()).front();
      chosen = shapeOf(mixture.getIds()).back();
    }
    if (auto parameter = dyn_cast<ParameterOp>(op))
      for (auto [name, size] : llvm::zip_equal(parameter.getAxes().getAsValueRange<StringAttr>(),
                                               parameter.getType().getShape()))
        named[name.str()].insert(size);
  });
}

std::string findConflict(const Parallelism &parallel, const ModelSizes &model) {
  std::string conflict = conflictAmongKeys(parallel);
  for (auto [heads, kvHeads] : model.heads)
    if (conflict.empty())
      conflict = conflictOfHeads(parallel, heads, kvHeads);
  for (auto find : {conflictOfDecoding, conflictOfRecurrences, conflictOfExperts, conflictOfSizes,
                    conflictOfImages, conflictOfStages})
    if (conflict.empty())
      conflict = find(parallel, model);
  return conflict;
}

std::vector<std::string> nearestLayouts(const Parallelism &parallel, const ModelSizes &model,
                                        int64_t microBatchesAStep) {
  auto steps = [](int64_t from, int64_t to) { return std::abs(std::log2(1.0 * from / to)); };
  std::set<std::pair<double, std::string>> found;
  for (int64_t ranks = parallel.ranks(); found.empty() && ranks > 0; --ranks)
    for (int64_t dp : divisorsOf(std::gcd(ranks, microBatchesAStep)))
      for (int64_t tp : divisorsOf(ranks / dp))
        for (int64_t cp : divisorsOf(ranks / dp / tp)) {
          Parallelism other = withDegrees(parallel, dp, tp, ranks / dp / tp / cp, cp, model);
          // Replicas are the plainest way to use ranks that are left over.
          double distance = steps(parallel.dp, dp) / 2 + steps(parallel.tp, tp) +
                            steps(parallel.pp, other.pp) + steps(parallel.cp, cp) +
                            steps(parallel.ep, other.ep);
          if (findConflict(other, model).empty())
            found.emplace(distance, overridesFrom(parallel, other));
        }
  std::vector<std::string> nearest;
  for (auto next = found.begin(); next != found.end() && nearest.size() < 3; ++next)
    nearest.push_back(next->second);
  return nearest;
}

} // namespace lfc::passes
