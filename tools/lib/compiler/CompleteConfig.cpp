#include "tools/lib/compiler/CompleteConfig.h"

#include "models/Models.h"
#include "runtime/support/Error.h"
#include "runtime/support/Json.h"

#include <nlohmann/json.hpp>

namespace lfc {

nlohmann::json completeConfig(nlohmann::json config, const std::string &source) {
  config.erase("quantization_config"); // it describes the files, not the model
  // A family reads its keys as it builds, so it builds the least batch.
  mlir::MLIRContext context(mlir::MLIRContext::Threading::DISABLED);
  mlir::OwningOpRef<mlir::ModuleOp> module =
      mlir::ModuleOp::create(mlir::UnknownLoc::get(&context));
  nlohmann::json complete;
  auto built = models::buildModel(*module, dumpJson(config), {1, 1, 1}, {}, {}, {}, &complete);
  if (!built)
    throw InputError("{}: {}", source, toString(built.takeError()));
  return complete;
}

} // namespace lfc
