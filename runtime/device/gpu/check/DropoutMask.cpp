#include "runtime/device/gpu/check/DropoutMask.h"

#include <algorithm>
#include <cmath>

namespace lfc::runtime::gpu {
namespace {

/// The output is the probabilities times v. So with a slice of the identity for v, it is a slice of
/// the probabilities.
std::vector<float> probabilitiesOf(const schema::AttentionT &attention, Image image,
                                   const DropoutMask::Compute &compute) {
  const schema::ViewT &v = *attention.v;
  int64_t keys = v.shape[1], kvHeads = v.shape[2], size = v.shape[3];
  int64_t queries = elementCountOf(*attention.out) / size;
  std::vector<float> all(queries * keys), identity(elementCountOf(v));
  for (int64_t first = 0; first < keys; first += size) {
    for (int64_t index = 0; index < std::ssize(identity); ++index)
      identity[index] = index / size / kvHeads % keys == first + index % size ? 1 : 0;
    writeTensor(image, v, identity);
    std::vector<float> slice = readTensor(compute(image), *attention.out);
    for (int64_t query = 0; query < queries; ++query)
      std::copy_n(&slice[query * size], std::min(size, keys - first), &all[query * keys + first]);
  }
  return all;
}

float dotOf(const float *left, const float *right, int64_t size) {
  return std::inner_product(left, left + size, right, 0.F);
}

void addScaled(float *target, float factor, const float *source, int64_t size) {
  for (int64_t index = 0; index < size; ++index)
    target[index] += factor * source[index];
}

} // namespace

DropoutMask::DropoutMask(const schema::TaskT &task, const Image &start, const Compute &library)
    : forward(*task.commands.front()->operation.AsAttention()), keys(forward.k->shape[1]),
      kvHeads(forward.k->shape[2]), size(forward.k->shape[3]), valueSize(forward.v->shape[3]) {
  schema::TaskT plain(task);
  plain.commands.resize(1);
  plain.commands.front()->operation.AsAttention()->dropout = 0;
  probabilities = probabilitiesOf(forward, start,
                                  [&](const Image &image) { return computeOnHost(plain, image); });
  kept = probabilitiesOf(forward, start, library);
  for (size_t index = 0; index < kept.size(); ++index) {
    if (probabilities[index] > 1e-6F)
      ++counted, dropped += kept[index] == 0 ? 1 : 0;
    kept[index] = kept[index] == 0 ? 0 : probabilities[index] / (1 - forward.dropout);
  }

  end = computeOnHost(plain, start);
  computeOutput();
  if (const schema::AttentionGradT *gradient = task.commands.back()->operation.AsAttentionGrad())
    computeGradients(*gradient);
}

bool DropoutMask::dropsItsShare() const {
  double share = forward.dropout, deviation = std::sqrt(share * (1 - share) / counted);
  return std::abs(droppedShare() - share) <= 5 * deviation + 0.01;
}

void DropoutMask::forEachQuery(const std::function<void(int64_t, int64_t, int64_t)> &take) const {
  int64_t length = forward.q->shape[1], heads = forward.q->shape[2];
  for (int64_t query = 0; query < elementCountOf(*forward.q) / size; ++query)
    take(query * keys, query,
         query / heads / length * keys * kvHeads + query % heads / (heads / kvHeads));
}

void DropoutMask::computeOutput() {
  std::vector<float> v = readTensor(end, *forward.v), out(elementCountOf(*forward.out));
  forEachQuery([&](int64_t scores, int64_t query, int64_t firstKey) {
    for (int64_t key = 0; key < keys; ++key)
      addScaled(&out[query * valueSize], kept[scores + key],
                &v[(firstKey + key * kvHeads) * valueSize], valueSize);
  });
  writeTensor(end, *forward.out, std::move(out));
}

void DropoutMask::computeGradients(const schema::AttentionGradT &gradient) {
  std::vector<float> q = readTensor(end, *forward.q), k = readTensor(end, *forward.k),
                     v = readTensor(end, *forward.v), out = readTensor(end, *forward.out),
                     dOut = readTensor(end, *gradient.d_out);
  std::vector<float> dq(q.size()), dk(k.size()), dv(v.size());
  forEachQuery([&](int64_t scores, int64_t query, int64_t firstKey) {
    const float *upstream = &dOut[query * valueSize];
    float mean = dotOf(upstream, &out[query * valueSize], valueSize);
    for (int64_t score = scores, key = firstKey; score < scores + keys; ++score, key += kvHeads) {
      if (probabilities[score] == 0)
        continue;
      float slope = forward.scale * (kept[score] * dotOf(upstream, &v[key * valueSize], valueSize) -
                                     probabilities[score] * mean);
      if (forward.softcap != 0) {
        float capped = std::tanh(forward.scale * dotOf(&q[query * size], &k[key * size], size) /
                                 forward.softcap);
        slope *= 1 - capped * capped;
      }
      addScaled(&dq[query * size], slope, &k[key * size], size);
      addScaled(&dk[key * size], slope, &q[query * size], size);
      addScaled(&dv[key * valueSize], kept[score], upstream, valueSize);
    }
  });
  writeTensor(end, *gradient.dq, std::move(dq));
  writeTensor(end, *gradient.dk, std::move(dk));
  writeTensor(end, *gradient.dv, std::move(dv));
}

} // namespace lfc::runtime::gpu
