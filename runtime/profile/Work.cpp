#include "runtime/profile/Work.h"

#include <algorithm>

namespace lfc::runtime {
namespace {

Work workOf(const schema::Gemm &gemm, double flops) {
  using enum Arithmetic;
  Arithmetic kind = gemm.a()->type() == schema::ElementType::F32 ? F32 : Bf16;
  if (gemm.scales())
    kind = gemm.scales()->scaling() == schema::Scaling::Tensor ? Fp8 : Fp8Blocks;
  return {kind, flops,
          bytesIn(gemm.a()) + bytesIn(gemm.b()) + bytesIn(gemm.addend()) +
              bytesIn(gemm.c()) * (gemm.accumulate() ? 2 : 1)};
}

Work workOf(const schema::GroupedGemm &gemm, double flops) {
  // The views have room for more rows than an even load fills.
  const auto &a = *gemm.a()->shape();
  double filled = flops / (2.0 * static_cast<double>(a[0]) * static_cast<double>(a[1]) *
                           static_cast<double>(*gemm.c()->shape()->rbegin()));
  double result = bytesIn(gemm.c()) * (gemm.accumulate() ? 2 : 1);
  double matrices = gemm.sums_rows() ? result : bytesIn(gemm.b());
  double rows = gemm.sums_rows() ? bytesIn(gemm.b()) : result;
  return {gemm.scales() ? Arithmetic::GroupedFp8 : Arithmetic::Grouped, flops,
          filled * (bytesIn(gemm.a()) + rows) + matrices};
}

double operandBytes(const schema::Attention &attention) {
  return bytesIn(attention.q()) + bytesIn(attention.k()) + bytesIn(attention.v()) +
         bytesIn(attention.out());
}

} // namespace

double Work::secondsAt(double flopRate, double byteRate) const {
  return std::max(flopRate > 0 ? flops / flopRate : 0, byteRate > 0 ? bytes / byteRate : 0);
}

double bytesIn(const schema::View *view) {
  if (!view)
    return 0;
  auto bytes = static_cast<double>(elementBytes(view->type()));
  for (int64_t size : *view->shape())
    bytes *= static_cast<double>(size);
  return bytes;
}

Work workOf(const schema::Replacement &replacement) {
  return {replacement.is_attention() ? Arithmetic::OwnAttention : Arithmetic::OwnMatmul,
          replacement.flops(), static_cast<double>(replacement.bytes())};
}

std::optional<Work> workOf(const schema::Command &command) {
  double flops = command.flops();
  if (const schema::Gemm *gemm = command.operation_as_Gemm())
    return workOf(*gemm, flops);
  if (const schema::GroupedGemm *gemm = command.operation_as_GroupedGemm())
    return workOf(*gemm, flops);
  if (const schema::Attention *attention = command.operation_as_Attention())
    return Work{Arithmetic::Attention, flops, operandBytes(*attention)};
  if (const schema::AttentionGrad *gradient = command.operation_as_AttentionGrad())
    return Work{Arithmetic::Attention, flops, 2 * operandBytes(*gradient->forward())};
  if (command.operation_as_Launch())
    return Work{flops > 0 ? std::optional(Arithmetic::Generated) : std::nullopt, flops,
                static_cast<double>(command.bytes())};
  return std::nullopt;
}

} // namespace lfc::runtime
