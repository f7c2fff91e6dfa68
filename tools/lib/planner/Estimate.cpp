#include "tools/lib/planner/Estimate.h"

#include "tools/lib/planner/costs/Traffic.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace lfc::plan {
namespace {

using costs::Arithmetic;
using costs::Pattern;
using Fate = OpSurvey::Fate;
using Kind = OpSurvey::Kind;

/// Amounts are those of one rank, and unless said of one layer and one micro-batch.
class Estimator {
public:
  Estimator(const Layout &layout, const Problem &problem)
      : options(problem.options), model(problem.model), cluster(problem.cluster),
        p(layout.parallel), mode(layout.recompute == "none"   ? None
                                 : layout.recompute == "full" ? Full
                                                              : Selective),
        sequences(static_cast<double>(layout.microBatchSize)) {
    for (const auto &[op, count] : model.ops)
      add(op, count);
  }

  Estimate result() const { return {stepSeconds(), stateBytes(), activationBytes()}; }

private:
  /// A rank's share of what one sequence has.
  double own(double amount) const { return amount * sequences / double(p.cp * p.tp); }

  Arithmetic arithmeticOf(Kind kind) const {
    const auto &gpu = options.target.gpu;
    bool isF32 = element == 4;
    if (kind == Kind::Attention)
      return options.target.host || (gpu->hasAttentionLibrary && !isF32) ? Arithmetic::Attention
                                                                         : Arithmetic::Generated;
    if (kind == Kind::Experts)
      return options.target.host || (gpu->hasGroupedGemmLibrary && !isF32) ? Arithmetic::Grouped
                                                                           : Arithmetic::Generated;
    if (kind == Kind::Dense && model.precision == "fp8")
      return Arithmetic::Fp8Blocks;
    return isF32 ? Arithmetic::F32 : Arithmetic::Bf16;
  }

  /// An op is a library call and a fused kernel over its activations. Its backward pass has two of
  /// each, unless its weights are frozen.
  void add(const OpSurvey &op, double count) {
    Fate fate = op.fates[mode];
    double activations = own(op.inputs + op.outputs);
    double weights = op.weights / double(op.kind == Kind::Experts ? expertShards : p.tp);
    auto call = [&](double bytesOfWeight) {
      return cluster.secondsFor(
          {arithmeticOf(op.kind), own(op.flops), element * activations + bytesOfWeight * weights});
    };
    double kernel = cluster.secondsFor({.bytes = element * activations});
    double once = call(element) + kernel;
    double weightGradient =
        (weights > 0 ? model.trainedShare : 1) * call((microBatches > 1 ? 2 : 1) * gradientBytes);
    double seconds = (fate == Fate::Recomputed ? 3 : 2) * once + weightGradient + kernel;
    if (op.kind == Kind::Head) {
      headSeconds += count * seconds;
      return;
    }
    double share = count / layers;
    computeSeconds += share * seconds;
    forwardSeconds += share * once;
    attentionSeconds += op.kind == Kind::Attention ? share * call(element) : 0;

    double room = op.kind == Kind::Experts ? share * reserve : share;
    savedElements += fate == Fate::Saved ? room * own(op.outputs) : 0;
    // Ulysses saves attention's activations as they were exchanged, too.
    if (op.kind == Kind::Attention && fate == Fate::Saved && p.cp > 1 && p.cpMode == "ulysses")
      savedElements += share * (mode == None ? own(op.outputs) : activations);
    madeElements += room * own(op.outputs);
    deferredElements += weights > 0 ? room * activations : 0;
  }

  /// Among so many ranks, which lie `stride` apart, for a tensor of so many bytes.
  double exchange(Pattern pattern, double bytes, int64_t members, int64_t stride) const {
    costs::Reach reach{members, std::clamp<int64_t>(cluster.devicesPerHost / stride, 1, members)};
    double share = pattern == Pattern::Pair ? 1 : 1 - 1 / static_cast<double>(members);
    return costs::linkTimeOf(pattern, share * bytes, reach, cluster).seconds();
  }

  /// What is left of a message's time beside so much arithmetic.
  double exposed(double seconds, double beside) const {
    return cluster.overlaps ? std::max(seconds - beside, seconds / 20) : seconds;
  }

  /// For a byte of each parameter, round the ranks that share it.
  double sharingSeconds(double dense, double experts) const {
    return exchange(Pattern::Ring, dense, p.dp * p.cp, p.tp) +
           exchange(Pattern::Ring, experts, expertReplicas, p.tp * p.ep / withExperts);
  }

  double layerSeconds() const {
    double queries = own(model.queries) / layers;
    double passes = mode == Full ? 3 : 2;
    double gather = exchange(Pattern::Ring, element * residual * double(p.tp), p.tp, 1);
    double messages = (4 * passes - 1) * gather + exposed(3 * gather, forwardSeconds / 2);
    double allToAll =
        2 * passes *
        exchange(Pattern::Scatter, element * own(model.routed) / layers, p.ep, p.tp / withExperts);
    messages += p.schedule == "dualpipev" ? allToAll / 2 : allToAll;
    double keys = element * own(model.keysAndValues) / layers *
                  double(std::max<int64_t>(1, p.tp / model.kvHeads));
    if (p.cpMode == "ulysses") {
      messages += passes * exchange(Pattern::Scatter, 2 * element * queries + keys, p.cp, p.tp);
    } else if (p.cp > 1) {
      auto steps = static_cast<double>(p.cp);
      messages +=
          exposed(5 * steps * exchange(Pattern::Pair, keys, p.cp, p.tp), 3 * attentionSeconds) +
          20 * steps * cluster.secondsFor({.bytes = 2 * queries});
    }
    return computeSeconds + messages + exposed(shardingSeconds(), 0.6 * computeSeconds);
  }

  /// What ZeRO 2 and 3 send.
  double shardingSeconds() const {
    return sharingSeconds(denseLayer, expertLayer) *
           ((p.zero >= 2 ? gradientBytes * model.trainedShare : 0) +
            (p.zero == 3 ? 2 * element : 0));
  }

  double stepSeconds() const {
    double layer = layerSeconds(), turn = 0;
    for (const ScheduleSurvey::Rank &rank : schedule.ranks)
      turn = std::max(turn, rank.layers * layer + (rank.hasHead ? headSeconds : 0));
    // A task's first gather and last sum have nothing to hide behind.
    turn += chunks * shardingSeconds();
    if (p.pp > 1)
      turn += exposed(2 * chunks * exchange(Pattern::Pair, element * residual, 2, p.ranks() / p.pp),
                      turn);
    double seconds = turn * (microBatches + schedule.bubble);

    double sharing = model.trainedShare * sharingSeconds(denseHere, expertsHere);
    if (p.zero < 2)
      seconds += exposed((p.zero == 0 ? 2 : 1) * gradientBytes * sharing, turn / 2 / chunks);
    if (p.zero == 1 || p.zero == 2)
      seconds += element * sharing;
    double updated = model.trainedShare * (p.zero == 0 ? denseHere + expertsHere : shard);
    return seconds + cluster.secondsFor({.bytes = (packs ? 4 * element + 8 : 34) * updated}) +
           (options.offload.optimizer ? optimizerBytes * updated / cluster.toHost.rate : 0);
  }

  double stateBytes() const {
    double whole = denseHere + expertsHere, sharded = p.zero == 0 ? whole : shard;
    bool offloads = options.offload.optimizer && options.target.gpu;
    double trained = (offloads ? 0 : optimizerBytes) * sharded + gradientBytes * sharded;
    if (p.zero == 1 && shard < whole && microBatches > 1)
      trained += gradientBytes * whole;
    double base = options.lora && options.lora->nf4 ? 0.57 : element;
    double read = p.zero == 3 ? shard : whole;
    bool readsMasters = (element == 4 || packs) && (p.zero == 3 || sharded == whole) && !offloads;
    return model.trainedShare * (trained + (readsMasters ? 0 : element * read)) +
           (1 - model.trainedShare) * base * read + communicatorBytes();
  }

  double communicatorBytes() const {
    if (options.target.host || p.ranks() == 1)
      return 0;
    std::vector<int64_t> peers(2 + (p.tp > 1 ? 1 : 0) + (p.dp * p.cp > 1 ? 2 : 0) +
                               (p.pp > 1 ? 4 : 0));
    if (p.cp > 1)
      peers.push_back(p.cpMode == "ulysses" ? p.cp - 1 : 0);
    if (p.ep > 1)
      peers.insert(peers.end(), {p.ep - 1, 0, 0});
    peers.push_back(p.ranks() - 1);
    return double(options.target.gpu->memoryOfCommunicators(peers));
  }

  double activationBytes() const {
    double stream = residual * (p.sequence ? 1 : double(p.tp)), held = 0;
    bool offloads = options.offload.activations && options.target.gpu;
    for (const ScheduleSurvey::Rank &rank : schedule.ranks)
      held = std::max(
          held, (rank.inFlight * (stream + savedElements) + rank.deferred * deferredElements) *
                    (offloads ? 3 / std::max(3.0, rank.layers) : 1));
    double logits = std::min(own(model.tokens * model.vocabulary) * element,
                             options.target.gpu ? 0x1p30 : 0x1p28);
    double largest = std::max(denseLayer + expertLayer, outer / 2);
    double buffers = (p.zero == 3 ? 2 * element : 0) +
                     (p.zero == 3 || shard < denseHere + expertsHere ? gradientBytes : 0);
    return element * (held + 1.5 * madeElements) + (p.pp > 1 ? 0 : logits) +
           buffers * model.trainedShare * largest;
  }

  const CompileOptions &options;
  const ModelSurvey &model;
  const costs::Cluster &cluster;
  const Parallelism &p;
  enum { None, Selective, Full } mode;
  double sequences;

  double element = model.precision == "f32" ? 4 : 2;
  bool packs = options.optimization.packsState;
  /// For each parameter: its gradient; and its master and moments.
  double gradientBytes = packs ? element : 4;
  double optimizerBytes = packs ? element + 4 : options.optimization.name == "muon" ? 8.5 : 12;
  double layers = static_cast<double>(std::max<int64_t>(1, model.layers));
  double chunks = p.schedule == "dualpipev" ? 2 : double(p.chunks);
  double microBatches = double(options.globalBatchSize) / sequences / double(p.dp);
  const ScheduleSurvey &schedule = model.scheduleOf(p, std::llround(microBatches));
  double layersHere = std::ranges::max(schedule.ranks, {}, &ScheduleSurvey::Rank::layers).layers;
  double reserve = p.ep == 1 ? 1 : p.epReserve > 0 ? *p.epReserve : double(p.ep);
  double residual = own(model.tokens * model.hidden);
  /// The tensor ranks that hold different experts, and the ranks that hold the same.
  int64_t withExperts = std::gcd(p.tp, p.ep);
  int64_t expertReplicas = p.dp * p.cp * withExperts / p.ep;

  /// Parameters.
  double denseLayer = model.layerParameters / layers / double(p.tp);
  int64_t expertShards = p.ep * p.tp / withExperts;
  double expertLayer = model.expertParameters / layers / double(expertShards);
  double outer = model.outerParameters / double(p.tp);
  double denseHere =
      layersHere * denseLayer + (p.pp == 1 || p.schedule == "dualpipev" ? outer : outer / 2);
  double expertsHere = layersHere * expertLayer;
  double shard = denseHere / double(p.dp * p.cp) + expertsHere / double(expertReplicas);

  /// Summed over the ops. Elements are those that a layer makes, those that it saves for the
  /// backward pass, and those that its weight gradients read.
  double computeSeconds = 0, forwardSeconds = 0, attentionSeconds = 0, headSeconds = 0;
  double madeElements = 0, savedElements = 0, deferredElements = 0;
};

} // namespace

Estimate estimate(const Layout &layout, const Problem &problem) {
  return Estimator(layout, problem).result();
}

} // namespace lfc::plan
