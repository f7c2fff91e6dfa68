// The commands that compute: kernels, matmuls and attention.

#include "runtime/artifact/Checker.h"

#include "runtime/artifact/Scales.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

namespace lfc::runtime::verify {
namespace {

using namespace schema;
using Shape = std::vector<int64_t>;

Shape shapeOf(const View &view) { return {view.shape()->begin(), view.shape()->end()}; }

/// A matmul's result has its operands' type, or bf16 for FP8, or else f32.
ElementType resultType(const View &operand, const View &result) {
  if (result.type() == ElementType::F32)
    return ElementType::F32;
  return operand.type() == ElementType::E4M3 ? ElementType::BF16 : operand.type();
}

void verifyWorkspace(const ProgramChecker &check, const Range *workspace) {
  if (workspace)
    check.verifyRange("the workspace", workspace->offset(), workspace->bytes());
}

/// Returns the view's shape. It is FP8 just if it has `scales`.
Shape verifyView(const ProgramChecker &check, std::string_view what, const View &view, size_t rank,
                 const Scales *scales = nullptr) {
  if (scales)
    check.require(view.type() == ElementType::E4M3, "{} has scales, but is not FP8", what);
  else
    check.require(view.type() == ElementType::F32 || view.type() == ElementType::BF16,
                  "{} is neither f32 nor bf16", what);
  check.require(view.shape()->size() == rank && view.strides()->size() == rank,
                "{} needs {} dimensions", what, rank);
  Shape shape = shapeOf(view);
  Shape strides(view.strides()->begin(), view.strides()->end());
  check.require(strides.back() == 1, "{}'s last stride is {}, not 1", what, strides.back());
  uint64_t elements = 1;
  for (size_t axis = 0; axis < rank; ++axis) {
    // Rows may not overlap, and libraries are given 32-bit sizes.
    int64_t leastStride = axis + 1 < rank && shape[axis] > 1 ? shape.back() : 0;
    check.require(shape[axis] > 0 && static_cast<uint64_t>(shape[axis]) <= maxCount &&
                      strides[axis] >= leastStride,
                  "{} has shape {} and strides {}", what, shape, strides);
    elements = add(elements, multiply(shape[axis] - 1, strides[axis]));
  }
  uint64_t size = elementBytes(view.type());
  check.verifyRange(what, view.offset(), multiply(elements, size), size);
  return shape;
}

void verifyView(const ProgramChecker &check, std::string_view what, const View &view,
                const Shape &needed, ElementType type) {
  Shape shape = verifyView(check, what, view, needed.size());
  check.require(shape == needed, "{} has shape {}, but needs {}", what, shape, needed);
  check.require(view.type() == type, "{} is {}, but must be {}", what,
                EnumNameElementType(view.type()), EnumNameElementType(type));
}

/// For a view that has been verified.
void verifyDense(const ProgramChecker &check, std::string_view what, const View &view) {
  int64_t stride = 1;
  for (uint32_t axis = view.shape()->size(); axis-- > 0; stride *= view.shape()->Get(axis))
    check.require(view.shape()->Get(axis) == 1 || view.strides()->Get(axis) == stride,
                  "{} is not dense", what);
}

template <typename Matmul>
void verifyScales(const ProgramChecker &check, const Matmul &matmul) {
  const Scales *scales = matmul.scales();
  if (!scales)
    return;
  check.require(scales->scaling() <= Scaling::MAX, "its kind of scaling is unknown");
  auto [a, b] = scaleLayoutsOf(matmul);
  for (auto [range, layout] : {std::pair(scales->a(), a), std::pair(scales->b(), b)}) {
    check.require(range->bytes() / sizeof(float) >= layout.count, "{} bytes cannot hold {} scales",
                  range->bytes(), layout.count);
    check.verifyRange("a list of scales", range->offset(), range->bytes(), sizeof(float));
  }
}

/// The origin's values are known only at run time. They steer masks, and never an address.
void verifyOrigin(const ProgramChecker &check, const Attention &attention, const Shape &q) {
  const Range &origin = *attention.origin();
  check.require(origin.bytes() >= (attention.cached() ? q[0] : 1) * 4 * sizeof(int32_t),
                "its origin has {} bytes", origin.bytes());
  check.verifyRange("the origin", origin.offset(), origin.bytes(), sizeof(int32_t));
  auto holds = [](uint64_t whole, uint64_t part) { return part <= whole && whole <= maxCount; };
  check.require(holds(attention.whole_heads(), q[2]) && holds(attention.whole_length(), q[1]),
                "{} heads of {} tokens are no block of {} heads of {}", q[2], q[1],
                attention.whole_heads(), attention.whole_length());
}

} // namespace

void verifyLaunch(const ProgramChecker &check, const Launch &launch) {
  check.requireIndex("it launches kernel", launch.kernel(), check.artifact.kernels()->size());
  const auto &reach = *check.artifact.kernels()->Get(launch.kernel())->argument_bytes();
  const auto &arguments = *launch.arguments();
  check.require(arguments.size() == reach.size(),
                "it passes {} arguments to a kernel that takes {}", arguments.size(), reach.size());
  for (uint32_t index = 0; index < arguments.size(); ++index)
    check.verifyRange("an argument", arguments[index], reach[index]);
  if (const auto *maps = check.artifact.kernels()->Get(launch.kernel())->tensor_maps())
    for (const TensorMap *map : *maps)
      check.verifyRange("a tensor map", arguments[map->argument()], 1, 16);
}

void verifyGemm(const ProgramChecker &check, const Gemm &gemm) {
  bool isBatch = gemm.c()->shape()->size() == 3;
  size_t rows = isBatch ? 1 : 0, columns = rows + 1;
  Shape a = verifyView(check, "a", *gemm.a(), rows + 2, gemm.scales());
  Shape b = verifyView(check, "b", *gemm.b(), rows + 2, gemm.scales());
  check.require(!gemm.scales() || (!isBatch && !gemm.transpose_a() && gemm.transpose_b()),
                "a matmul of FP8 operands must be a single a x b^T");
  check.require(!gemm.scales() || !gemm.bias() || gemm.bias()->type() == ElementType::BF16,
                "a matmul of FP8 operands takes a bias only in bf16");
  verifyScales(check, gemm);
  if (gemm.transpose_a())
    std::swap(a[rows], a[columns]);
  if (gemm.transpose_b())
    std::swap(b[rows], b[columns]);
  check.require(a[columns] == b[rows] && (!isBatch || a[0] == b[0]), "it multiplies {} by {}", a,
                b);
  check.require(isBatch ? !gemm.bias() && !gemm.accumulate() : !gemm.addend() && gemm.scale() == 1,
                "only a single matmul has a bias or accumulates, and only a batch has a scale or "
                "an addend");
  check.require(gemm.a()->type() == gemm.b()->type(), "a and b differ in type");
  ElementType result = isBatch ? gemm.a()->type() : resultType(*gemm.a(), *gemm.c());
  Shape c = a;
  c.back() = b.back();
  check.require(!gemm.symmetric() || (isBatch && c[1] == c[2]),
                "only a batch of square results can be symmetric");
  verifyView(check, "c", *gemm.c(), c, result);
  if (gemm.addend())
    verifyView(check, "the addend", *gemm.addend(), c, result);
  if (gemm.bias())
    verifyView(check, "the bias", *gemm.bias(), {b[1]}, result);
  verifyWorkspace(check, gemm.workspace());
}

void verifyGroupedGemm(const ProgramChecker &check, const GroupedGemm &gemm) {
  Shape a = verifyView(check, "a", *gemm.a(), 2, gemm.scales());
  Shape b = verifyView(check, "b", *gemm.b(), gemm.sums_rows() ? 2 : 3, gemm.scales());
  check.require(!gemm.scales() || (gemm.transpose_b() && !gemm.sums_rows() &&
                                   gemm.scales()->scaling() == Scaling::Squares),
                "a grouped matmul of FP8 operands must be a x b^T, with scales for b's squares");
  verifyScales(check, gemm);
  check.require(gemm.a()->type() == gemm.b()->type(), "a and b differ in type");
  int64_t groups = 0;
  if (gemm.sums_rows()) {
    check.require(!gemm.transpose_b(), "it sums rows, so it cannot transpose b");
    check.require(a[0] == b[0], "a has {} rows, but b has {}", a[0], b[0]);
    groups = verifyView(check, "c", *gemm.c(), 3)[0];
    verifyView(check, "c", *gemm.c(), {groups, a[1], b[1]}, ElementType::F32);
  } else {
    check.require(!gemm.accumulate() || !gemm.scales(), "it is in FP8, so it cannot accumulate");
    if (gemm.transpose_b())
      std::swap(b[1], b[2]);
    check.require(a[1] == b[1], "it multiplies {} by {}", a, b);
    groups = b[0];
    verifyView(check, "c", *gemm.c(), {a[0], b[2]}, resultType(*gemm.a(), *gemm.c()));
  }
  verifyDense(check, "a", *gemm.a());
  verifyDense(check, "b", *gemm.b());
  verifyDense(check, "c", *gemm.c());
  const Range &offsets = *gemm.offsets();
  check.require(offsets.bytes() >= (groups + 1) * sizeof(int32_t),
                "the offsets of {} groups have {} bytes", groups, offsets.bytes());
  check.verifyRange("the list of offsets", offsets.offset(), offsets.bytes(), sizeof(int32_t));
  verifyWorkspace(check, gemm.workspace());
}

void verifyAttention(const ProgramChecker &check, const Attention &attention) {
  ElementType type = attention.q()->type();
  Shape q = verifyView(check, "q", *attention.q(), 4);
  int64_t kvHeads = verifyView(check, "k", *attention.k(), 4)[2];
  check.require(q[2] % kvHeads == 0, "{} heads cannot share {} kv heads", q[2], kvHeads);
  int64_t valueSize = std::min(verifyView(check, "v", *attention.v(), 4)[3], q[3]);
  int64_t keys = attention.cached() ? static_cast<int64_t>(attention.whole_length()) : q[1];
  check.require(!attention.cached() ||
                    (attention.origin() && !attention.spans() && attention.dropout() == 0),
                "with a cache it needs an origin, and can have no spans or dropout");
  verifyView(check, "k", *attention.k(), {q[0], keys, kvHeads, q[3]}, type);
  verifyView(check, "v", *attention.v(), {q[0], keys, kvHeads, valueSize}, type);
  verifyView(check, "out", *attention.out(), {q[0], q[1], q[2], valueSize}, type);
  verifyView(check, "lse", *attention.lse(), {q[0], q[2], q[1]}, ElementType::F32);
  verifyDense(check, "lse", *attention.lse());

  check.require(std::isfinite(attention.scale()), "its scale is {}", attention.scale());
  check.require(attention.softcap() >= 0 && std::isfinite(attention.softcap()), "its softcap is {}",
                attention.softcap());
  check.require(attention.window() == 0 || attention.causal(), "it has a window but is not causal");
  check.require(attention.chunk() == 0 || attention.causal(), "it has chunks but is not causal");
  check.require(attention.dropout() >= 0 && attention.dropout() < 1, "its dropout is {}",
                attention.dropout());
  if (attention.dropout() != 0) {
    const Range *random = attention.random();
    check.require(random && random->bytes() >= sizeof(RandomState),
                  "its dropout has no random state");
    check.verifyRange("the random state", random->offset(), random->bytes(), alignof(RandomState));
  }
  verifyWorkspace(check, attention.workspace());
  if (attention.origin())
    verifyOrigin(check, attention, q);
  if (const Range *spans = attention.spans()) {
    uint64_t length = attention.origin() ? attention.whole_length() : q[1];
    check.require(spans->bytes() ==
                      multiply(multiply(q[0], length), attention.span_words() * sizeof(int32_t)),
                  "its spans have {} bytes", spans->bytes());
    check.require(attention.span_words() == 2 ||
                      (attention.span_words() == 5 && attention.longest() > 0),
                  "its spans have {} words", attention.span_words());
    check.verifyRange("the spans", spans->offset(), spans->bytes(), sizeof(int32_t));
  }
}

void verifyAttentionGrad(const ProgramChecker &check, const AttentionGrad &grad) {
  const Attention &forward = *grad.forward();
  verifyAttention(check, forward);
  check.require(!forward.cached(), "an attention with a cache has no gradient");
  ElementType type = forward.q()->type();
  verifyView(check, "d_out", *grad.d_out(), shapeOf(*forward.out()), type);
  verifyView(check, "dq", *grad.dq(), shapeOf(*forward.q()), type);
  verifyView(check, "dk", *grad.dk(), shapeOf(*forward.k()), type);
  verifyView(check, "dv", *grad.dv(), shapeOf(*forward.v()), type);
}

} // namespace lfc::runtime::verify
