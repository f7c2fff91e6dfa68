#include "codegen/ExpandMath.h"

#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Math/Transforms/Passes.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

#include <numbers>

using namespace mlir;

namespace lfc::codegen {
namespace {

/// Takes whole turns off an angle in f64. RoPE's angles reach millions, where the polynomials' own
/// reduction in f32 would leave no correct digit.
void reduceAngle(Operation *op) {
  ImplicitLocOpBuilder b(op->getLoc(), op);
  Value angle = op->getOperand(0);
  auto vector = dyn_cast<VectorType>(angle.getType());
  Type wide = vector ? Type(vector.clone(b.getF64Type())) : b.getF64Type();
  auto constant = [&](double value) {
    return createScalarOrSplatConstant(b, b.getLoc(), wide, APFloat(value));
  };
  constexpr double turn = 2 * std::numbers::pi;
  Value turns = arith::MulFOp::create(b, arith::ExtFOp::create(b, wide, angle), constant(1 / turn));
  Value part = arith::SubFOp::create(b, turns, math::RoundEvenOp::create(b, turns));
  op->setOperand(0, arith::TruncFOp::create(b, angle.getType(),
                                            arith::MulFOp::create(b, part, constant(turn))));
}

} // namespace

LogicalResult expandMath(Operation *module, RewritePatternSet patterns) {
  module->walk([](Operation *op) {
    if (isa<math::SinOp, math::CosOp>(op))
      reduceAngle(op);
  });
  populateMathPolynomialApproximationPatterns(patterns, [](StringRef name) {
    return llvm::is_contained<StringRef>(
        {"math.cos", "math.erf", "math.exp", "math.log", "math.sin", "math.tanh"}, name);
  });
  if (failed(applyPatternsGreedily(module, std::move(patterns))))
    return module->emitError() << "the expansion of mathematical functions did not settle";
  return success();
}

} // namespace lfc::codegen
