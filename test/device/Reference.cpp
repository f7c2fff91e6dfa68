#include "test/device/Reference.h"

#include "test/device/Philox.h"

#include <bit>
#include <cmath>
#include <cstring>

namespace lfc::test {
namespace {

std::vector<double> read(const Memory &memory, const schema::ViewT &view) {
  std::vector<double> values(elementCount(view));
  for (size_t element = 0; element < values.size(); ++element)
    values[element] = get(memory, view, element);
  return values;
}

void write(Memory &memory, const schema::ViewT &view, const std::vector<double> &values) {
  for (size_t element = 0; element < values.size(); ++element)
    set(memory, view, element, values[element]);
}

} // namespace

void referenceGemm(Memory &memory, const schema::GemmT &gemm) {
  std::vector<double> a = read(memory, *gemm.a), b = read(memory, *gemm.b);
  std::vector<double> c = read(memory, *gemm.c);
  int64_t m = gemm.c->shape.end()[-2], n = gemm.c->shape.back(), k = a.size() * n / c.size();
  for (int64_t element = 0; element < std::ssize(c); ++element) {
    int64_t number = element / (m * n), i = element / n % m, j = element % n;
    double sum = gemm.bias ? get(memory, *gemm.bias, j) : 0;
    for (int64_t l = 0; l < k; ++l)
      sum += gemm.scale * a[number * m * k + (gemm.transpose_a ? l * m + i : i * k + l)] *
             b[number * k * n + (gemm.transpose_b ? j * k + l : l * n + j)];
    if (gemm.addend)
      sum += gemm.addend_scale * get(memory, *gemm.addend, element);
    c[element] = gemm.accumulate ? c[element] + sum : sum;
  }
  write(memory, *gemm.c, c);
}

void referenceGroupedGemm(Memory &memory, const schema::GroupedGemmT &gemm,
                          const std::vector<int32_t> &offsets) {
  std::vector<double> a = read(memory, *gemm.a), b = read(memory, *gemm.b);
  std::vector<double> c = read(memory, *gemm.c);
  int64_t width = gemm.a->shape[1], n = gemm.c->shape.back();
  if (!gemm.accumulate)
    std::fill_n(c.begin(), gemm.sums_rows ? std::ssize(c) : offsets.back() * n, 0);
  for (int64_t group = 0; group + 1 < std::ssize(offsets); ++group)
    for (int64_t row = offsets[group]; row < offsets[group + 1]; ++row)
      for (int64_t i = 0; i < width; ++i)
        for (int64_t j = 0; j < n; ++j) {
          int64_t stacked = group * width * n + (gemm.transpose_b ? j * width + i : i * n + j);
          if (gemm.sums_rows)
            c[stacked] += a[row * width + i] * b[row * n + j];
          else
            c[row * n + j] += a[row * width + i] * b[stacked];
        }
  write(memory, *gemm.c, c);
}

void referenceAttention(Memory &memory, const schema::AttentionGradT &gradient) {
  const schema::AttentionT &forward = *gradient.forward;
  std::vector<double> q = read(memory, *forward.q), k = read(memory, *forward.k);
  std::vector<double> v = read(memory, *forward.v), dOut = read(memory, *gradient.d_out);
  std::vector<double> out(dOut.size()), dq(q.size()), dk(k.size()), dv(v.size());
  std::vector<double> lse(elementCount(*forward.lse));
  int64_t length = forward.q->shape[1], heads = forward.q->shape[2], size = forward.q->shape[3];
  int64_t keys = forward.k->shape[1], kvHeads = forward.k->shape[2];
  int64_t window = std::min<uint64_t>(forward.window, keys);
  auto word = [&](const std::unique_ptr<schema::Range> &range, int64_t index) -> int64_t {
    int32_t value = 0;
    if (range)
      std::memcpy(&value, &memory[range->offset() + index * sizeof value], sizeof value);
    return value;
  };
  // Those of the greatest power of two of heads, and then every other one of twice as many.
  std::vector<double> slopes;
  double power = std::bit_floor<uint64_t>(forward.origin ? forward.whole_heads : heads);
  for (double step : {1.0, 0.5})
    for (int64_t head = 0; head < power; ++head)
      slopes.push_back(forward.alibi ? std::exp2(-8 * (head + step) / power) : 0);
  schema::RandomState state;
  if (forward.random)
    std::memcpy(&state, &memory[forward.random->offset()], sizeof state);

  for (int64_t line = 0; line < std::ssize(lse); ++line) {
    int64_t row = line / length / heads, head = line / length % heads, i = line % length;
    int64_t query = ((row * length + i) * heads + head) * size;
    auto key = [&](int64_t j) {
      return ((row * keys + j) * kvHeads + head / (heads / kvHeads)) * size;
    };
    int64_t valueSize = forward.v->shape[3], output = query / size * valueSize;
    int64_t place = i + (forward.cached ? word(forward.origin, 4 * row + 2) : 0);
    int64_t begin = window ? std::max<int64_t>(0, place - window + 1) : 0;
    int64_t end = forward.causal ? std::min(place + 1, keys) : keys;
    if (forward.spans) {
      begin = std::max(begin, word(forward.spans, 2 * (row * length + i)));
      end = std::min(end, word(forward.spans, 2 * (row * length + i) + 1));
    }
    if (auto chunk = static_cast<int64_t>(forward.chunk))
      begin =
          std::max(begin, place - (place - word(forward.spans, 2 * (row * length + i))) % chunk);
    std::vector<double> p(keys), dp(keys), capSlope(keys, 1);
    double sum = 0, delta = 0;
    for (int64_t j = begin; j < end; ++j) {
      double score = 0;
      for (int64_t d = 0; d < size; ++d)
        score += q[query + d] * k[key(j) + d] * forward.scale;
      if (forward.softcap != 0) {
        capSlope[j] = 1 / std::pow(std::cosh(score / forward.softcap), 2);
        score = forward.softcap * std::tanh(score / forward.softcap);
      }
      sum += p[j] = std::exp(score - slopes[head + word(forward.origin, 1)] * (place - j));
    }
    lse[line] = std::log(sum);
    for (int64_t j = begin; j < end; ++j) {
      p[j] /= sum;
      uint64_t index = (state.first_row() * heads * length + line) * length + j;
      bool isDropped = uniform(state.key(), state.step(), index) < forward.dropout;
      double keep = isDropped ? 0 : 1 / (1.0 - forward.dropout);
      for (int64_t d = 0, value = key(j) / size * valueSize; d < valueSize; ++d) {
        out[output + d] += p[j] * keep * v[value + d];
        dv[value + d] += p[j] * keep * dOut[output + d];
        dp[j] += keep * dOut[output + d] * v[value + d];
      }
      delta += p[j] * dp[j];
    }
    for (int64_t j = begin; j < end; ++j)
      for (int64_t d = 0; d < size; ++d) {
        double dScore = p[j] * (dp[j] - delta) * capSlope[j] * forward.scale;
        dq[query + d] += dScore * k[key(j) + d];
        dk[key(j) + d] += dScore * q[query + d];
      }
  }
  write(memory, *forward.out, out);
  write(memory, *forward.lse, lse);
  write(memory, *gradient.dq, dq);
  write(memory, *gradient.dk, dk);
  write(memory, *gradient.dv, dv);
}

} // namespace lfc::test
