// The input is a config.json. A graph that is built from it must be a valid one.

#include "dialects/graph/Graph.h"
#include "models/Models.h"
#include "runtime/support/Json.h"
#include "test/fuzz/Fuzz.h"

#include "mlir/IR/Verifier.h"

void lfc::fuzz::parse(std::string_view input) {
  std::string config = readModelConfig(put("config.json", input).parent_path(), "{}");
  // A context keeps all that it has interned, so it must not last.
  mlir::MLIRContext context(mlir::MLIRContext::Threading::DISABLED);
  context.loadDialect<graph::GraphDialect>();
  mlir::OwningOpRef<mlir::ModuleOp> module =
      mlir::ModuleOp::create(mlir::UnknownLoc::get(&context));
  auto built = models::buildModel(*module, config, {.batchSize = 2, .length = 8}, {}, {}, {});
  if (!built)
    llvm::consumeError(built.takeError());
  else if (failed(mlir::verify(*module)))
    std::abort();
}
