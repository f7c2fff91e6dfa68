// Times the host's matmuls beside oneDNN's and OpenBLAS's, on the shapes of two training steps.
// The three take turns, so that a noisy machine treats them alike.

#include "runtime/device/host/Command.h"
#include "runtime/device/host/Machine.h"

#include <cblas.h>
#include <dnnl.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <chrono>

using namespace lfc;
using namespace lfc::runtime::host;

namespace {

constexpr int64_t tokens = 512, rounds = 5;
/// Room for the largest matrix, and for weights to leave the caches before their next turn.
constexpr int64_t regionFloats = 96 << 20;

struct Layer {
  int64_t in, out, count;
};

struct Matmul {
  int64_t m, n, k;
  bool transposeA, transposeB;
  float *a, *b, *c;

  int64_t lda() const { return transposeA ? m : k; }
  int64_t ldb() const { return transposeB ? k : n; }
};

class Benchmark {
public:
  Benchmark() {
    for (int64_t element = 0; element < 3 * regionFloats; ++element)
      floats[element] = static_cast<float>(element % 97 - 48) / 1000;
  }

  double peakFlops() { return measurePeakFlops(context.routines, workers); }

  void runModel(std::string_view name, std::initializer_list<Layer> layers) {
    fmt::print("{:28} {:>8} {:>8} {:>8}  GFLOP/s, median of {}\n", name, "lfc", "oneDNN",
               "OpenBLAS", rounds);
    std::array<double, 3> step = {};
    for (auto [in, out, count] : layers) {
      float *x = floats, *y = floats + regionFloats;
      // A null operand is the weights, or their gradient.
      for (Matmul matmul : {Matmul{tokens, out, in, false, true, x, nullptr, y},
                            Matmul{tokens, in, out, false, false, y, nullptr, x},
                            Matmul{out, in, tokens, true, false, y, x, nullptr}}) {
        fmt::print("m={:<6} n={:<6} k={:<6}{}{}", matmul.m, matmul.n, matmul.k,
                   matmul.transposeA ? 'T' : 'N', matmul.transposeB ? 'T' : 'N');
        std::array<std::array<double, rounds>, 3> times = {};
        for (int round = 0; round < rounds; ++round)
          for (int contender = 0; contender < 3; ++contender)
            times[contender][round] =
                time(contender, matmul, in * out, std::min<int64_t>(count, 6));
        for (int contender = 0; contender < 3; ++contender) {
          std::ranges::sort(times[contender]);
          double seconds = times[contender][rounds / 2];
          step[contender] += count * seconds;
          fmt::print(" {:8.0f}", 2e-9 * tokens * in * out / seconds);
        }
        fmt::print("\n");
      }
    }
    fmt::print("{:28} {:8.2f} {:8.2f} {:8.2f}  seconds\n\n", "a step's matmuls", step[0], step[1],
               step[2]);
  }

private:
  /// The mean over several layers' weights.
  double time(int contender, Matmul p, int64_t weightFloats, int64_t calls) {
    float *&weights = p.b ? p.c : p.b;
    // The result goes elsewhere, so that the operands stay finite.
    if (&weights != &p.c)
      p.c += regionFloats / 2;
    auto start = std::chrono::steady_clock::now();
    for (int64_t call = 0; call < calls; ++call, nextWeights += weightFloats) {
      nextWeights = nextWeights + weightFloats > regionFloats ? 0 : nextWeights;
      weights = floats + 2 * regionFloats + nextWeights;
      if (contender == 0)
        multiplyWithLfc(p);
      else if (contender == 1)
        dnnl_sgemm(p.transposeA ? 'T' : 'N', p.transposeB ? 'T' : 'N', p.m, p.n, p.k, 1, p.a,
                   p.lda(), p.b, p.ldb(), 0, p.c, p.n);
      else
        cblas_sgemm(CblasRowMajor, p.transposeA ? CblasTrans : CblasNoTrans,
                    p.transposeB ? CblasTrans : CblasNoTrans, p.m, p.n, p.k, 1, p.a, p.lda(), p.b,
                    p.ldb(), 0, p.c, p.n);
    }
    std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    // Each library's threads spin for a while after a call.
    std::this_thread::sleep_for(std::chrono::milliseconds(contender == 2 ? 120 : 10));
    return elapsed.count() / calls;
  }

  void multiplyWithLfc(const Matmul &p) {
    flatbuffers::FlatBufferBuilder builder;
    auto view = [&](const float *data, int64_t elements, int64_t columns) {
      std::vector<int64_t> shape = {elements / columns, columns}, strides = {columns, 1};
      return schema::CreateViewDirect(builder, (data - floats) * sizeof(float),
                                      schema::ElementType::F32, &shape, &strides);
    };
    builder.Finish(schema::CreateGemm(builder, view(p.a, p.m * p.k, p.lda()),
                                      view(p.b, p.k * p.n, p.ldb()), view(p.c, p.m * p.n, p.n), {},
                                      p.transposeA, p.transposeB));
    prepareGemm(*flatbuffers::GetRoot<schema::Gemm>(builder.GetBufferPointer()), context)
        ->run(workers);
  }

  Arena arena{3 * regionFloats * sizeof(float)};
  float *floats = reinterpret_cast<float *>(arena.data());
  Context context{arena.data(), *supportedRoutines().front(), threadCount()};
  Workers workers{context.threads, coreCacheBytes()};
  int64_t nextWeights = 0;
};

} // namespace

int main() { // NOLINT(bugprone-exception-escape)
  Benchmark benchmark;
  fmt::print("peak: {:.0f} GFLOP/s\n", benchmark.peakFlops() / 1e9);
  benchmark.runModel(
      "GPT-2",
      {{768, 2304, 12}, {768, 768, 12}, {768, 3072, 12}, {3072, 768, 12}, {768, 50304, 1}});
  benchmark.runModel(
      "SmolLM2-135M",
      {{576, 960, 30}, {576, 576, 30}, {576, 3072, 30}, {1536, 576, 30}, {576, 49152, 1}});
}
