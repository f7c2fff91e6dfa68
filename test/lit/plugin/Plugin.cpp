// A user's plugin: a dialect with the op `demo.tanh`, and a pass that turns that op, and each
// `graph.logistic`, into `math.tanh`.

#include "dialects/graph/Graph.h"

#include "mlir/IR/Builders.h"
#include "mlir/Pass/Pass.h"
#include "mlir/Tools/Plugins/DialectPlugin.h"
#include "mlir/Tools/Plugins/PassPlugin.h"

using namespace mlir;

namespace {

struct DemoDialect : Dialect {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(DemoDialect)

  explicit DemoDialect(MLIRContext *context)
      : Dialect(getDialectNamespace(), context, TypeID::get<DemoDialect>()) {
    allowUnknownOperations();
  }
  static StringRef getDialectNamespace() { return "demo"; }
};

struct UseTanh : PassWrapper<UseTanh, OperationPass<ModuleOp>> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(UseTanh)

  StringRef getArgument() const override { return "use-tanh"; }

  void runOnOperation() override {
    getOperation().walk([](Operation *op) {
      if (!isa<lfc::graph::LogisticOp>(op) && op->getName().getStringRef() != "demo.tanh")
        return;
      OpBuilder builder(op);
      auto tanh = math::TanhOp::create(builder, op->getLoc(), op->getOperand(0));
      lfc::graph::setLayer(tanh, lfc::graph::layerOf(op));
      op->replaceAllUsesWith(tanh);
      op->erase();
    });
  }
};

} // namespace

extern "C" PassPluginLibraryInfo mlirGetPassPluginInfo() {
  return {MLIR_PLUGIN_API_VERSION, "demo", "1", [] { PassRegistration<UseTanh>(); }};
}

extern "C" DialectPluginLibraryInfo mlirGetDialectPluginInfo() {
  return {MLIR_PLUGIN_API_VERSION, "demo", "1",
          [](DialectRegistry *registry) { registry->insert<DemoDialect>(); }};
}
