#include "tools/lib/planner/Estimate.h"

#include "tools/lib/planner/costs/Messages.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace lfc::plan {
namespace {

using costs::Arithmetic;
using costs::Pattern;

/// Amounts are those of one rank, and unless said of one layer and one micro-batch.
class Estimator {
public:
  Estimator(const Layout &layout, const Problem &problem)
      : options(problem.options), model(problem.model), cluster(problem.cluster),
        p(layout.parallel), isFull(layout.recompute == "full"),
        keepsAll(layout.recompute == "none"), rows(static_cast<double>(layout.microBatchSize)) {}

  Estimate result() const { return {stepSeconds(), stateBytes(), activationBytes()}; }

private:
  /// Of a model's amount for one row.
  double own(double amount) const { return amount / layers * rows / double(p.cp * p.tp); }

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

  double product(Arithmetic kind, double flops, double bytes) const {
    return cluster.secondsFor({kind, flops, bytes});
  }

  /// For a byte of each parameter, round the ranks that share it.
  double sharingSeconds(double dense, double experts) const {
    return exchange(Pattern::Ring, dense, p.dp * p.cp, p.tp) +
           exchange(Pattern::Ring, experts, expertReplicas, p.tp * p.ep / withExperts);
  }

  double layerSeconds() const {
    double denseFlops = own(model.wideningFlops + model.narrowingFlops);
    auto products = [&](double bytesOfParameter) {
      return product(denseKind, denseFlops, bytesOfParameter * denseLayer) +
             product(groupedKind, own(model.expertFlops), bytesOfParameter * expertLayer);
    };
    double attention = own(model.attentionFlops) / cluster.rateOf(attentionKind);
    double kernels = element *
                         (10 * residual + own(1.5 * model.widened + 4 * model.attended +
                                              4 * model.routed + 1.5 * model.expertInner)) /
                         cluster.memoryRate +
                     (model.experts > 0 ? 24 : 10) * cluster.commandSeconds;
    double forward = products(element) + attention + kernels;
    double again = isFull ? 0.85 * forward
                   : keepsAll
                       ? 0
                       : (own(model.widened) * 2 * model.hidden) / cluster.rateOf(denseKind) +
                             own(model.expertFlops) / cluster.rateOf(groupedKind);
    double arithmetic = forward + again + products(element) + 2 * attention + 2 * kernels +
                        model.trainedShare * products(microBatches > 1 ? 8 : 4);

    double passes = isFull ? 3 : 2;
    double gather = exchange(Pattern::Ring, element * residual * double(p.tp), p.tp, 1);
    double messages = (4 * passes - 1) * gather + exposed(3 * gather, forward / 2);
    double trade =
        2 * passes *
        exchange(Pattern::Scatter, element * own(model.routed), p.ep, p.tp / withExperts);
    messages += p.schedule == "dualpipev" ? trade / 2 : trade;
    double keys =
        element * own(model.keysAndValues) * double(std::max<int64_t>(1, p.tp / model.kvHeads));
    if (p.cpMode == "ulysses") {
      messages +=
          passes * exchange(Pattern::Scatter, 2 * element * own(model.attended) + keys, p.cp, p.tp);
    } else if (p.cp > 1) {
      auto steps = static_cast<double>(p.cp);
      messages +=
          exposed(5 * steps * exchange(Pattern::Pair, keys, p.cp, p.tp), 3 * attention) +
          steps * (40 * own(model.attended) / cluster.memoryRate + 20 * cluster.commandSeconds);
    }
    return arithmetic + messages + exposed(shardingSeconds(), 0.6 * arithmetic);
  }

  /// What ZeRO 2 and 3 send.
  double shardingSeconds() const {
    return sharingSeconds(denseLayer, expertLayer) *
           ((p.zero >= 2 ? 4 * model.trainedShare : 0) + (p.zero == 3 ? 2 * element : 0));
  }

  /// For all of its stages. They have whole layers, shared out by their FLOPs.
  double busiestRank(double layerTime, double headTime) const {
    if (p.pp == 1)
      return layers * layerTime + headTime;
    double stages = double(p.pp) * chunks;
    double headLayers =
        layers * model.headFlops /
        (model.wideningFlops + model.narrowingFlops + model.expertFlops + model.attentionFlops);
    double last = std::max(0.0, std::round((layers + headLayers) / stages - headLayers));
    double other = (layers - last) / (stages - 1);
    return std::max(std::ceil(chunks * other) * layerTime,
                    (last + (chunks - 1) * std::ceil(other)) * layerTime + headTime);
  }

  double stepSeconds() const {
    double layer = layerSeconds();
    double head = 3 * model.headFlops * rows / double(p.cp * p.tp) / cluster.rateOf(headKind);
    // A task's first gather and last sum have nothing to hide behind.
    double turn = busiestRank(layer, head) + chunks * shardingSeconds();
    if (p.pp > 1)
      turn += exposed(2 * chunks * exchange(Pattern::Pair, element * residual, 2, p.ranks() / p.pp),
                      turn);
    double gain = p.schedule == "zero-bubble" ? 3 : p.schedule == "dualpipev" ? 6 : chunks;
    if (microBatches < double(p.pp) * (p.schedule == "dualpipev" ? 2 : 1))
      gain = 1.2;
    double seconds = turn * (microBatches + double(p.pp - 1) / gain);

    double sharing = model.trainedShare * sharingSeconds(denseHere, expertsHere);
    if (p.zero < 2)
      seconds += exposed((p.zero == 0 ? 8 : 4) * sharing, turn / 2 / chunks);
    if (p.zero == 1 || p.zero == 2)
      seconds += element * sharing;
    double updated = model.trainedShare * (p.zero == 0 ? denseHere + expertsHere : shard);
    return seconds + 34 * updated / cluster.memoryRate +
           (options.offload.optimizer ? 12 * updated / cluster.toHost.rate : 0);
  }

  double stateBytes() const {
    double whole = denseHere + expertsHere, sharded = p.zero == 0 ? whole : shard;
    double moments = options.optimization.name == "muon" ? 4.5 : 8;
    bool offloads = options.offload.optimizer && options.target.gpu;
    double trained = (offloads ? 0 : moments + 4) * sharded + 4 * sharded;
    if (p.zero == 1 && shard < whole && microBatches > 1)
      trained += 4 * whole;
    double base = options.lora && options.lora->nf4 ? 0.57 : element;
    double read = p.zero == 3 ? shard : whole;
    bool readsMasters = element == 4 && (p.zero == 3 || sharded == whole) && !offloads;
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
    double reserve = p.ep == 1 ? 1 : p.epReserve > 0 ? *p.epReserve : double(p.ep);
    double stream = residual * (p.sequence ? 1 : double(p.tp));
    double narrow = 2 * stream + own(model.attended + model.routed);
    double all =
        narrow + own(model.widened + reserve * (model.expertInner + (p.ep > 1 ? model.routed : 0)));
    double kept = keepsAll ? all : isFull ? stream : narrow;
    auto ranks = static_cast<double>(p.pp);
    double held = kept * std::min(microBatches, p.schedule == "interleaved" ? 1.7 * ranks : ranks);
    if (p.schedule == "gpipe")
      held = kept * microBatches;
    else if (p.pp > 1 && (p.schedule == "zero-bubble" || p.schedule == "dualpipev"))
      held = (1.6 * all + 0.3 * kept) * std::min(microBatches, ranks);
    double saved = held * (options.offload.activations && options.target.gpu ? 3 : layersHere);

    double logits =
        std::min(model.tokens * rows / double(p.cp) * model.vocabulary / double(p.tp) * element,
                 options.target.gpu ? 0x1p30 : 0x1p28);
    double largest = std::max(denseLayer + expertLayer, outer / 2);
    double inFlight = p.zero == 3 ? 4 + 2 * element : shard < denseHere + expertsHere ? 4 : 0;
    return element * (saved + 1.5 * all) + (p.pp > 1 ? 0 : logits) +
           inFlight * model.trainedShare * largest;
  }

  const CompileOptions &options;
  const ModelSurvey &model;
  const costs::Cluster &cluster;
  const Parallelism &p;
  bool isFull, keepsAll;
  double rows;

  double element = model.precision == "f32" ? 4 : 2;
  Arithmetic headKind = model.precision == "f32" ? Arithmetic::F32 : Arithmetic::Bf16;
  Arithmetic denseKind = model.precision == "fp8" ? Arithmetic::Fp8Blocks : headKind;
  bool isGpu = !options.target.host;
  Arithmetic attentionKind = isGpu && (!options.target.gpu->hasAttentionLibrary || element == 4)
                                 ? Arithmetic::Generated
                                 : Arithmetic::Attention;
  Arithmetic groupedKind = isGpu && (!options.target.gpu->hasGroupedGemmLibrary || element == 4)
                               ? Arithmetic::Generated
                               : Arithmetic::Grouped;

  double layers = static_cast<double>(std::max<int64_t>(1, model.layers));
  double layersHere = std::ceil(layers / double(p.pp));
  double chunks = p.schedule == "dualpipev" ? 2 : double(p.chunks);
  double microBatches = double(options.globalBatchSize) / rows / double(p.dp);
  double residual = model.tokens * model.hidden * rows / double(p.cp * p.tp);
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
};

} // namespace

Estimate estimate(const Layout &layout, const Problem &problem) {
  return Estimator(layout, problem).result();
}

} // namespace lfc::plan
