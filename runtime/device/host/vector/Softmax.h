// The elementwise part of attention, on blocks of scores.

#pragma once

#include "runtime/device/host/vector/Vector.h"

namespace lfc::runtime::host {

/// e^x for x below 88, to about 2e-7 of its value. It is 0 below -87, and NaN for NaN.
static inline Floats exponential(Floats x) {
  // x = n ln 2 + r. Adding 1.5 x 2^23 rounds to an integer and leaves it in the low bits.
  constexpr float shifter = 0x1.8p23F, log2OfE = 1.44269504F;
  constexpr float ln2High = 0.693359375F, ln2Low = -2.12194440e-4F;
  Floats shifted = x * log2OfE + shifter, n = shifted - shifter;
  Floats r = x - n * ln2High - n * ln2Low;
  Floats series = r * (1.F / 5040) + 1.F / 720;
  series = ((series * r + 1.F / 120) * r + 1.F / 24) * r + 1.F / 6;
  series = ((series * r + 0.5F) * r + 1) * r + 1;
  auto power = __builtin_bit_cast(Floats, (__builtin_bit_cast(Words, shifted) + 127) << 23);
  return x < -87 ? Floats{} : series * power;
}

/// To about 3e-7 of its value. Near 0 the quotient would cancel, so a series serves there.
static inline Floats hyperbolicTangent(Floats x) {
  Floats square = x * x, size = x < 0 ? -x : x, decay = exponential(-2 * size);
  Floats series = square * (-1382.F / 155925) + 62.F / 2835;
  series = (((series * square - 17.F / 315) * square + 2.F / 15) * square - 1.F / 3) * square + 1;
  Floats quotient = (1 - decay) / (1 + decay);
  return size < 0.35F ? x * series : x < 0 ? -quotient : quotient;
}

struct Scores {
  /// What the softmax takes: minus infinity where hidden.
  Floats values;
  /// Those of the values by q . k.
  Floats derivatives;
};

/// Of one key.
static inline Scores maskedScores(const ScoreBlock &block, int64_t key, int64_t query) {
  Ints distance = laneNumbers() + static_cast<int32_t>(query - key);
  Floats scores = load(block.scores + key * blockQueries + query) * block.scale;
  Floats derivatives = splat(block.scale);
  if (block.softcap != 0) [[unlikely]] {
    Floats share = hyperbolicTangent(scores * (1 / block.softcap));
    scores = share * block.softcap;
    derivatives *= 1 - share * share;
  }
  if (block.slope != 0) [[unlikely]]
    scores -= (__builtin_convertvector(distance, Floats) + block.lead) * block.slope;
  Ints visible = (distance >= block.firstVisible) & (distance < block.endVisible);
  if (block.firstKeys) {
    Ints first, end;
    __builtin_memcpy(&first, block.firstKeys + query, sizeof first);
    __builtin_memcpy(&end, block.endKeys + query, sizeof end);
    visible &= (first <= static_cast<int32_t>(key)) & (static_cast<int32_t>(key) < end);
  }
  if (block.gapFirst) {
    Ints first, end;
    __builtin_memcpy(&first, block.gapFirst + query, sizeof first);
    __builtin_memcpy(&end, block.gapEnd + query, sizeof end);
    Ints isBefore = static_cast<int32_t>(key) < first;
    visible &= isBefore | (end <= static_cast<int32_t>(key));
    if (block.slope != 0) [[unlikely]]
      scores += isBefore != 0 ? load(block.gapLength + query) * block.slope : Floats{};
  }
  return {visible != 0 ? scores : splat(-__builtin_inff()), derivatives};
}

static inline void advanceSoftmax(const ScoreBlock &shared, float *maxima, float *sums,
                                  float *outputs, int64_t size) {
  const ScoreBlock block = shared; // which the stores below cannot alias
  for (int64_t query = 0; query < block.queries; query += lanes) {
    Floats oldMaximum = load(maxima + query), maximum = oldMaximum;
    for (int64_t key = 0; key < block.keys; ++key) {
      Floats scores = maskedScores(block, key, query).values;
      store(block.scores + key * blockQueries + query, scores);
      maximum = scores > maximum ? scores : maximum;
    }
    Floats sum = {};
    for (int64_t key = 0, at = query; key < block.keys; ++key, at += blockQueries) {
      Floats weight = exponential(load(block.scores + at) - maximum);
      sum += weight;
      store(block.scores + at, block.keep ? weight * load(block.keep + at) : weight);
    }
    Floats decay = exponential(oldMaximum - maximum);
    store(maxima + query, maximum);
    store(sums + query, load(sums + query) * decay + sum);
    for (int64_t row = 0, at = query; row < size; ++row, at += blockQueries)
      store(outputs + at, load(outputs + at) * decay);
  }
}

static inline float takeSoftmax(const ScoreRow &shared) {
  const ScoreRow row = shared;
  Floats maxima = splat(-__builtin_inff()), sums = {};
  for (int64_t key = 0; key < row.keys; key += lanes) {
    Floats scores = load(row.scores + key) * row.scale;
    if (row.softcap != 0)
      scores = hyperbolicTangent(scores * (1 / row.softcap)) * row.softcap;
    Ints distance = static_cast<int32_t>(row.keys - 1 - key) - laneNumbers();
    scores -= __builtin_convertvector(distance, Floats) * row.slope;
    scores = distance >= 0 ? scores : splat(-__builtin_inff());
    store(row.scores + key, scores);
    maxima = scores > maxima ? scores : maxima;
  }
  float maximum = maxima[0];
  for (int64_t lane = 1; lane < lanes; ++lane)
    maximum = maxima[lane] > maximum ? maxima[lane] : maximum;
  for (int64_t key = 0; key < row.keys; key += lanes) {
    Floats weights = exponential(load(row.scores + key) - maximum);
    store(row.scores + key, weights);
    sums += weights;
  }
  const float sum = sumOfLanes(sums);
  for (int64_t key = 0; key < row.keys; key += lanes)
    store(row.scores + key, load(row.scores + key) * (1 / sum));
  return maximum + __builtin_logf(sum);
}

static inline void differentiateSoftmax(const ScoreBlock &shared, const float *lse,
                                        const float *delta, float *gradients) {
  const ScoreBlock block = shared;
  for (int64_t query = 0; query < block.queries; query += lanes) {
    Floats queryLse = load(lse + query), queryDelta = load(delta + query);
    for (int64_t key = 0, at = query; key < block.keys; ++key, at += blockQueries) {
      auto [scores, derivatives] = maskedScores(block, key, query);
      Floats probability = exponential(scores - queryLse);
      Floats keep = block.keep ? load(block.keep + at) : splat(1);
      store(block.scores + at, probability * keep);
      store(gradients + at, probability * derivatives * (load(gradients + at) * keep - queryDelta));
    }
  }
}

} // namespace lfc::runtime::host
