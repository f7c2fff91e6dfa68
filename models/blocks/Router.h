#pragma once

#include "models/blocks/Layers.h"

namespace lfc::models {

/// Chooses each token's experts, in f32. Of equal scores, the lower number wins.
struct Router {
  int64_t experts = 0;
  int64_t topK = 0;
  enum class Score { Softmax, Sigmoid, SqrtSoftplus } score = Score::Softmax;
  std::string module = ".gate";
  bool hasLogitBias = false;
  /// SparseMixer's jitter_eps, if that makes the choice.
  std::optional<double> sparseMixerEpsilon;

  /// A token's experts come from its best `topKGroups`, by the sum of each one's `scoring` best.
  int64_t groups = 1, topKGroups = 1, scoring = 1;
  /// Reads `n_group` and `topk_group`, with these defaults.
  void readGroups(Config &config, int64_t defaultGroups, int64_t defaultTopK, int64_t best);

  /// The chosen scores may be divided by their sum, or by `minSum` if that is more.
  bool renormalizes = false;
  double minSum = 1e-20;
  double scale = 1;
  /// The name of a further, learned scale for each expert, if there is one.
  std::string scalesName;

  /// A correction bias counts in the choice, and not in the weights. No name means none.
  std::string biasName;
  graph::Shape biasShape;
  /// If it has a name, a table gives the experts of each token of the `vocabulary`, and the scores
  /// only weigh them.
  std::string tableName;
  int64_t vocabulary = 0;
  double balanceLoss = 0; ///< the config's coefficient

  /// Makes it DeepSeek-V3's, with these defaults for the groups and `routed_scaling_factor`.
  void readBiasedSigmoid(Config &config, int64_t defaultGroups, int64_t defaultTopK,
                         double defaultScale);
};

struct Routing {
  Tensor ids, weights; ///< [batch, sequence, topK]
  /// The most tokens that an expert keeps of a batch entry. A dropped choice's id is `experts`.
  std::optional<int64_t> capacity;
};

/// In training it also adds its auxiliary losses to the objective, reports them, and counts
/// tokens for the bias. The model has `layers` such routers.
Routing route(ModelBuilder &b, const std::string &name, Tensor x, const Router &router,
              double stddev, int64_t layers);

/// The same for a choice that a model has made itself. `logits` and `bias` may be null.
Routing adoptRouting(ModelBuilder &b, const Router &router, Routing made, Tensor logits,
                     Tensor bias, int64_t layers);

} // namespace lfc::models
