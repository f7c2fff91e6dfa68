#include "dialects/graph/GraphBuilder.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_EXPANDORTHOGONALIZE
#include "passes/Passes.h.inc"

namespace {

/// A step takes each singular value s to a s + b s^3 + c s^5.
struct Polynomial {
  double a, b, c;
};

/// A published set. After its last step it starts over, or with `settles` repeats that one.
struct Coefficients {
  StringLiteral name;
  bool settles;
  std::vector<Polynomial> steps;
};

std::vector<Polynomial> polynomialsFor(StringRef name, size_t count) {
  constexpr Polynomial simple = {3.4445, -4.7750, 2.0315};
  // clang-format off
  static const std::vector<Coefficients> sets = {
    {"simple", false, {simple}},
    {"quintic", false, {{4.0848, -6.8946, 2.9270}, {3.9505, -6.3029, 2.6377},
        {3.7418, -5.5913, 2.3037}, {2.8769, -3.1427, 1.2046}, {2.8366, -3.0525, 1.2012}}},
    {"polar_express", true, {{8.2051, -22.9019, 16.4607}, {4.0664, -2.8612, 0.5184},
        {3.9096, -2.8234, 0.5250}, {3.2856, -2.4153, 0.4853}, {2.2779, -1.6198, 0.3985},
        {1.8726, -1.2307, 0.3585}, {1.8564, -1.2132, 0.3568}, {1.8750, -1.2500, 0.3750}}},
    {"aol", false, {{4.0098, -7.0585, 2.4635}, {3.4585, -5.5479, 2.5959},
        {2.7573, -3.2939, 1.4254}, {2.7215, -3.0494, 1.3169}}},
    {"deepseekv4", true, {simple, simple, simple, simple, simple, simple, simple, simple,
        {2, -1.5, 0.5}}},
    {"cans", true, {{8.4703, -25.1081, 18.6293}, {4.1828, -3.1087, 0.5806},
        {3.9619, -2.9541, 0.5630}, {3.2866, -2.4647, 0.5074}, {2.2737, -1.6447, 0.4162}}},
    {"cubic5", false, {{3.3656576, -3.3420992, 0}, {2.5744352, -1.4957376, 0},
        {2.5368962, -1.4312570, 0}, {2.4418906, -1.2764040, 0}, {2.2230472, -0.9630650, 0}}}};
  // clang-format on
  std::vector<Polynomial> steps;
  for (const Coefficients &set : sets)
    for (size_t step = 0, known = set.steps.size(); set.name == name && step < count; ++step)
      steps.push_back(set.steps[set.settles ? std::min(step, known - 1) : step % known]);
  return steps;
}

std::optional<double> scaleFor(StringRef name, double outputs, double inputs) {
  return llvm::StringSwitch<std::optional<double>>(name)
      .Case("match_rms_adamw", 0.2 * std::sqrt(std::max(outputs, inputs)))
      .Case("spectral", std::sqrt(std::max(outputs, inputs)))
      .Case("original", std::sqrt(std::max(1.0, outputs / inputs)))
      .Case("unit_rms_norm", std::sqrt(outputs / inputs))
      .Default(std::nullopt);
}

struct GemmOptions {
  bool transposeLhs = false, transposeRhs = false;
  double scale = 1;
  Value addend;
  double addendScale = 1;
  bool symmetric = false;
};

Tensor gemm(Tensor lhs, Tensor rhs, const GemmOptions &terms = {}) {
  GraphBuilder &b = lhs.getBuilder();
  Type type = typeOf(lhs).clone({lhs.shape()[0], lhs.shape()[terms.transposeLhs ? 2 : 1],
                                 rhs.shape()[terms.transposeRhs ? 1 : 2]});
  auto factor = [&](double value) { return value == 1 ? nullptr : b.getF32FloatAttr(value); };
  return b(BatchMatmulOp::create(b, type, lhs, rhs, terms.addend, terms.transposeLhs,
                                 terms.transposeRhs, factor(terms.scale), factor(terms.addendScale),
                                 terms.symmetric));
}

/// The Gram matrix is that of the shorter side, so a tall matrix needs no transposing.
bool isTall(Tensor x) { return x.shape()[1] > x.shape()[2]; }
Tensor gramOf(Tensor x) {
  return gemm(x, x, {.transposeLhs = isTall(x), .transposeRhs = !isTall(x), .symmetric = true});
}
Tensor transformed(Tensor x, Tensor square, const GemmOptions &terms) {
  return isTall(x) ? gemm(x, square, terms) : gemm(square, x, terms);
}

/// b G + c G^2.
Tensor higherTerms(Tensor gram, Polynomial p) {
  return gemm(gram, gram, {.scale = p.c, .addend = gram, .addendScale = p.b, .symmetric = true});
}

Tensor plainStep(Tensor x, Polynomial p, double scale) {
  Tensor gram = gramOf(x);
  return transformed(
      x, p.c == 0 ? gram : higherTerms(gram, p),
      {.scale = p.c == 0 ? p.b * scale : scale, .addend = x, .addendScale = p.a * scale});
}

/// Several steps on the Gram matrix G alone: a step multiplies x by P = a + b G + c G^2, and so
/// turns G into P G P. Only the product of all the P meets x. All the others are polynomials in
/// G, which commute, so their matmuls are symmetric.
Tensor gramSteps(Tensor x, ArrayRef<Polynomial> steps, double scale) {
  GraphBuilder &b = x.getBuilder();
  Tensor gram = gramOf(x), total;
  for (const Polynomial &p : steps) {
    Tensor higher = higherTerms(gram, p);
    auto timesStep = [&](Tensor y) {
      return gemm(y, higher, {.addend = y, .addendScale = p.a, .symmetric = true});
    };
    total = total ? timesStep(total)
                  : select(equal(b.iota(gram.shape(), 1), b.iota(gram.shape(), 2)),
                           (higher.widened() + p.a).to(x.element()), higher);
    if (&p == &steps.back())
      break;
    Tensor half = timesStep(gram);
    gram = gemm(higher, half, {.addend = half, .addendScale = p.a, .symmetric = true});
  }
  return transformed(x, total, {.scale = scale});
}

Tensor normalized(Tensor x) {
  Tensor norm = (x * x).rowSum().rowSum().apply<math::SqrtOp>(), least = norm.filled(1e-7);
  return x * (norm.filled(1) / select(less(norm, least), least, norm)).broadcast(x.shape(), {0});
}

struct ExpandOrthogonalize : impl::ExpandOrthogonalizeBase<ExpandOrthogonalize> {
  using Base::Base;

  void runOnOperation() override {
    auto ops = llvm::to_vector(getOperation().getOps<OrthogonalizeOp>());
    std::vector<Polynomial> polynomials = polynomialsFor(coefficients, steps);
    if (polynomials.empty() || !scaleFor(scale, 1, 1)) {
      getOperation().emitError() << "there are no " << steps.getValue() << " steps of "
                                 << coefficients.getValue() << ", or no scale " << scale.getValue();
      return signalPassFailure();
    }
    for (OrthogonalizeOp op : ops)
      expand(op, polynomials);
    if (!ops.empty())
      eraseUnused(getOperation().front());
  }

  void expand(OrthogonalizeOp op, ArrayRef<Polynomial> left) {
    GraphBuilder b(op);
    b.setName("optimizer.muon.orthogonalize");
    ArrayRef<int64_t> shape = shapeOf(op);
    int64_t rows = shape.drop_back().back(), columns = shape.back();
    double last =
        *(op.getInputMajor() ? scaleFor(scale, columns, rows) : scaleFor(scale, rows, columns));
    Tensor x = normalized(b(op.getInput()).reshape({rowsOf(shape) / rows, rows, columns}));
    x = x.to(bf16 ? Type(b.getBF16Type()) : b.getF32Type());

    // The Gram form takes fewer operations once one side is over 1.5 times the other. Its rounding
    // errors grow with each step, soonest at the start, so in bf16 it takes only two at a time.
    bool byGram = left.front().c != 0 && std::max(rows, columns) >= 2 * std::min(rows, columns);
    for (size_t most = 2; !left.empty(); most = bf16 ? 2 : 3) {
      ArrayRef<Polynomial> now = left.take_front(byGram ? most : 1);
      left = left.drop_front(now.size());
      double factor = left.empty() ? last : 1;
      x = now.size() > 1 ? gramSteps(x, now, factor) : plainStep(x, now.front(), factor);
    }

    // What would be rounded again can be the last matmul's result itself.
    x = x.reshape(shape);
    for (Operation *user : op->getUsers())
      if (bf16 && isa<arith::TruncFOp>(user))
        user->getResult(0).replaceAllUsesWith(x);
    op.getResult().replaceAllUsesWith(x.widened());
  }
};

} // namespace
} // namespace lfc::passes
