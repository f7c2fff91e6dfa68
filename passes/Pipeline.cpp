#include "passes/Pipeline.h"

#include "passes/Passes.h"

namespace lfc::passes {

std::vector<std::unique_ptr<mlir::Pass>>
buildPipeline(const PipelineOptions &options, std::unique_ptr<mlir::Pass> assignLibraries) {
  std::vector<std::unique_ptr<mlir::Pass>> passes;
  passes.push_back(createMergeProjections());
  passes.push_back(createPadVocabulary());
  passes.push_back(createApplyPrecision({options.bf16}));

  passes.push_back(createDifferentiate());
  passes.push_back(createChooseRecompute({options.recompute}));
  passes.push_back(createExpandLossHead({options.logitChunkBytes}));

  passes.push_back(createGroupParameters());
  passes.push_back(createAccumulateGradients({options.microBatches}));
  passes.push_back(createAddAdamw());
  passes.push_back(createAddInitializer());

  passes.push_back(createSplitReductions({options.strips}));
  passes.push_back(createInsertCopies());
  passes.push_back(createFuse());

  passes.push_back(createBufferize());
  passes.push_back(std::move(assignLibraries));
  passes.push_back(createPlanMemory());
  passes.push_back(createVerifyMemory());
  return passes;
}

} // namespace lfc::passes
