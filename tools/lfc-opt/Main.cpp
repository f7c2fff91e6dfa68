#include "codegen/artifact/AssignLibraries.h"
#include "passes/Passes.h"
#include "tools/lfc-opt/RecipePipeline.h"
#include "tools/lib/compiler/FindTarget.h"

#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "mlir/Transforms/Passes.h"

static llvm::Expected<lfc::codegen::Target> findTarget(const std::string &name) try {
  return lfc::findTarget(name);
} catch (const std::exception &error) {
  return llvm::createStringError(error.what());
}

int main(int argc, char **argv) {
  mlir::DialectRegistry registry;
  registry.insert<lfc::dist::DistDialect, lfc::exec::ExecDialect, lfc::graph::GraphDialect,
                  mlir::arith::ArithDialect, mlir::func::FuncDialect, mlir::math::MathDialect>();
  mlir::registerTransformsPasses();
  lfc::passes::registerLfcPasses();
  mlir::registerPass([] { return lfc::codegen::createAssignLibraries(findTarget); });
  mlir::registerPass(lfc::createRecipePipeline);
  return mlir::asMainReturnCode(mlir::MlirOptMain(
      argc, argv, "Runs lfc's passes on the output of lfc compile --emit\n", registry));
}
