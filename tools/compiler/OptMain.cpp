#include "codegen/AssignLibraries.h"
#include "passes/Passes.h"

#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "mlir/Transforms/Passes.h"

int main(int argc, char **argv) {
  mlir::DialectRegistry registry;
  registry.insert<lfc::dist::DistDialect, lfc::exec::ExecDialect, lfc::graph::GraphDialect,
                  mlir::arith::ArithDialect, mlir::func::FuncDialect, mlir::math::MathDialect>();
  mlir::registerTransformsPasses();
  lfc::passes::registerLfcPasses();
  mlir::registerPass([] { return lfc::codegen::createAssignLibraries(); });
  return mlir::asMainReturnCode(mlir::MlirOptMain(
      argc, argv, "Runs lfc's passes on the output of lfc compile --emit\n", registry));
}
