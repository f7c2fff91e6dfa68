#include "runtime/device/host/Command.h"

#include "runtime/artifact/Scales.h"
#include "runtime/device/host/Matrix.h"
#include "runtime/support/E4m3.h"

#include <algorithm>
#include <span>

namespace lfc::runtime::host {
namespace {

/// A matrix, or a stack of them.
class Scaled {
public:
  Scaled(const schema::View &view, const schema::Range &scales, schema::ScaleLayout layout,
         const std::byte *arena)
      : values(reinterpret_cast<const uint8_t *>(arena + view.offset())),
        scales(reinterpret_cast<const float *>(arena + scales.offset())), layout(layout),
        groupStride(view.strides()->Get(0)),
        rowStride(view.strides()->Get(view.strides()->size() - 2)) {}

  const uint8_t *row(int64_t group, int64_t row) const {
    return values + group * groupStride + row * rowStride;
  }
  float scale(int64_t group, int64_t row, int64_t block) const {
    return scales[layout.indexOf(group, row, block)];
  }

private:
  const uint8_t *values;
  const float *scales;
  schema::ScaleLayout layout;
  int64_t groupStride, rowStride;
};

/// A work item is a row of c.
class ScaledGemm final : public Command {
public:
  template <typename Matmul>
  ScaledGemm(const Matmul &matmul, const Context &context)
      : routines(context.routines),
        a(*matmul.a(), *matmul.scales()->a(), scaleLayoutsOf(matmul)[0], context.arena),
        b(*matmul.b(), *matmul.scales()->b(), scaleLayoutsOf(matmul)[1], context.arena),
        c(matrixOf(*matmul.c(), context.arena)), m(matmul.c()->shape()->Get(0)),
        n(matmul.c()->shape()->Get(1)), k(matmul.a()->shape()->Get(1)),
        accumulate(matmul.accumulate()) {
    if constexpr (std::is_same_v<Matmul, schema::GroupedGemm>)
      offsets = {reinterpret_cast<const int32_t *>(context.arena + matmul.offsets()->offset()),
                 static_cast<size_t>(matmul.b()->shape()->Get(0) + 1)};
    else if (matmul.bias())
      bias = matrixOf(*matmul.bias(), context.arena);
  }

  int64_t scratchFloats() const override { return 2 * n; }

  void run(Workers &workers) const override {
    workers.forEach(m, [&](int64_t row, float *sums) {
      int64_t group = 0;
      while (group + 1 < std::ssize(offsets) && offsets[group + 1] <= row)
        ++group;
      if (group + 1 == std::ssize(offsets))
        return;
      for (int64_t column = 0; column < n; ++column)
        sums[column] = dot(row, group, column);
      for (Matrix added : {bias, accumulate ? from(c, row, 0) : Matrix()})
        if (added.data)
          std::transform(sums, sums + n, floatsOf(widened(routines, added, 1, n, sums + n, n)),
                         sums, std::plus());
      routines.copy(matrixOf(sums, n), from(c, row, 0), 1, n);
    });
  }

private:
  float dot(int64_t row, int64_t group, int64_t column) const {
    constexpr int64_t length = schema::scaleBlock;
    const uint8_t *left = a.row(0, row), *right = b.row(group, column);
    float total = 0;
    for (int64_t block = 0; block * length < k; ++block) {
      float sum = 0;
      for (int64_t at = block * length; at < std::min(k, (block + 1) * length); ++at)
        sum += e4m3Values[left[at]] * e4m3Values[right[at]];
      total += sum * a.scale(0, row, block) * b.scale(group, column, block);
    }
    return total;
  }

  const VectorRoutines &routines;
  Scaled a, b;
  Matrix c, bias{};
  int64_t m, n, k;
  bool accumulate;
  /// Empty for a single matmul.
  std::span<const int32_t> offsets;
};

} // namespace

std::unique_ptr<Command> prepareScaledGemm(const schema::Gemm &gemm, const Context &context) {
  return std::make_unique<ScaledGemm>(gemm, context);
}

std::unique_ptr<Command> prepareScaledGemm(const schema::GroupedGemm &gemm,
                                           const Context &context) {
  return std::make_unique<ScaledGemm>(gemm, context);
}

} // namespace lfc::runtime::host
