// Computes an attention from its blocks, as ranks that share it do.

#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <functional>
#include <vector>

namespace lfc::test {

struct AttentionExtent {
  int64_t batch, sequence, heads, kvHeads, size;
};

/// Dense, in the shapes that the artifact's schema gives.
struct AttentionValues {
  std::vector<double> q, k, v, dOut, out, lse, dq, dk, dv;
};

/// The first row, head, query and key.
using BlockOrigin = std::array<int32_t, 4>;

/// Gets a block of q, k, v and dOut, and of the whole's out and lse for the backward pass. It
/// replaces the last two with the block's own, and sets the gradients.
using BlockAttention = std::function<void(const BlockOrigin &, AttentionValues &)>;

class AttentionInBlocks {
public:
  /// `part` divides `whole`. Of `given`, the gradients are not read.
  AttentionInBlocks(const AttentionExtent &whole, const AttentionExtent &part,
                    const AttentionValues &given, const BlockAttention &attend)
      : whole(whole), part(part), given(given) {
    result.out = result.dq = Values(given.q.size());
    result.dk = result.dv = Values(given.k.size());
    result.lse.assign(given.lse.size(), -INFINITY);
    for (int32_t row = 0; row < whole.batch; row += part.batch)
      for (int32_t head = 0; head < whole.heads; head += part.heads)
        for (int32_t query = 0; query < whole.sequence; query += part.sequence)
          for (int32_t key = 0; key < whole.sequence; key += part.sequence)
            addBlock({row, head, query, key}, attend);
  }

  /// out, lse and the gradients.
  AttentionValues result;

private:
  using Values = std::vector<double>;
  /// Where each element of a block's tensor lies in the whole's.
  using Places = std::vector<int64_t>;

  Places vectorPlaces(int64_t firstRow, int64_t firstToken, int64_t firstHead, int64_t heads,
                      int64_t wholeHeads) const {
    Places places;
    for (int64_t row = firstRow; row < firstRow + part.batch; ++row)
      for (int64_t token = firstToken; token < firstToken + part.sequence; ++token)
        for (int64_t at = firstHead * part.size; at < (firstHead + heads) * part.size; ++at)
          places.push_back((row * whole.sequence + token) * wholeHeads * whole.size + at);
    return places;
  }

  Places lsePlaces(int64_t firstRow, int64_t firstToken, int64_t firstHead) const {
    Places places;
    for (int64_t row = firstRow; row < firstRow + part.batch; ++row)
      for (int64_t head = firstHead; head < firstHead + part.heads; ++head)
        for (int64_t token = firstToken; token < firstToken + part.sequence; ++token)
          places.push_back((row * whole.heads + head) * whole.sequence + token);
    return places;
  }

  static Values gather(const Values &values, const Places &places) {
    Values gathered;
    for (int64_t place : places)
      gathered.push_back(values[place]);
    return gathered;
  }

  static void addTo(Values &sums, const Places &places, const Values &terms) {
    for (size_t at = 0; at < places.size(); ++at)
      sums[places[at]] += terms[at];
  }

  void addBlock(const BlockOrigin &origin, const BlockAttention &attend) {
    auto [row, head, query, key] = origin;
    Places queries = vectorPlaces(row, query, head, part.heads, whole.heads);
    Places keys =
        vectorPlaces(row, key, head * whole.kvHeads / whole.heads, part.kvHeads, whole.kvHeads);
    Places sums = lsePlaces(row, query, head);
    AttentionValues block{gather(given.q, queries),   gather(given.k, keys),
                          gather(given.v, keys),      gather(given.dOut, queries),
                          gather(given.out, queries), gather(given.lse, sums)};
    attend(origin, block);

    addTo(result.dq, queries, block.dq);
    addTo(result.dk, keys, block.dk);
    addTo(result.dv, keys, block.dv);
    // A weight of 0 does not hide a NaN, so a query that sees no key must have given numbers.
    for (size_t at = 0; at < queries.size(); ++at) {
      int64_t vector = at / part.size, token = vector / part.heads;
      int64_t sum = (token / part.sequence * part.heads + vector % part.heads) * part.sequence +
                    token % part.sequence;
      result.out[queries[at]] += block.out[at] * std::exp(block.lse[sum] - given.lse[sums[sum]]);
    }
    for (size_t at = 0; at < sums.size(); ++at)
      result.lse[sums[at]] = std::log(std::exp(result.lse[sums[at]]) + std::exp(block.lse[at]));
  }

  AttentionExtent whole, part;
  const AttentionValues &given;
};

} // namespace lfc::test
