#include "passes/Pipeline.h"

namespace lfc::passes {

std::vector<std::unique_ptr<mlir::Pass>>
buildPipeline(const PipelineOptions &options, std::unique_ptr<mlir::Pass> assignLibraries) {
  std::vector<std::unique_ptr<mlir::Pass>> passes;
  const Parallelism &p = options.parallel;
  passes.push_back(createVerifyRules());
  passes.push_back(
      createBuildMesh({p.dp, p.tp, p.sequence, p.tpY, p.pp, p.cp, p.cpMode, p.cpWindow, p.ep}));
  passes.push_back(createMergeProjections());
  passes.push_back(createPadVocabulary());
  passes.push_back(createShardParameters());
  passes.push_back(createApplyPrecision({options.bf16}));
  passes.push_back(createDifferentiate());

  passes.push_back(createPropagateShardings());
  passes.push_back(createLowerReshards());
  passes.push_back(createVerifyShardings());
  passes.push_back(createLocalize());

  passes.push_back(createFoldAdapters());
  passes.push_back(createAddKvCache({options.cacheLength}));
  passes.push_back(createAddRecurrentState({options.cacheLength > 0}));
  passes.push_back(createExpandPrefixSums());
  passes.push_back(createExpandRowMoves());
  passes.push_back(createExpandExperts({options.expertReserve}));
  passes.push_back(
      createChooseRecompute({options.recompute.mode, llvm::to_vector(options.recompute.layers)}));
  passes.push_back(createExpandLossHead({options.logitChunkBytes}));
  passes.push_back(createExpandAttention());
  passes.push_back(createExpandConvolutions());
  passes.push_back(createExpandScans());
  passes.push_back(createExpandComposites());
  passes.push_back(createAdvanceWeightGradients());
  passes.push_back(createHideExchanges());
  passes.push_back(createSliceProducts({static_cast<unsigned>(p.tpSlices)}));
  passes.push_back(createPackCollectives());
  passes.push_back(createApplyFp8(options.fp8));
  passes.push_back(
      createCutStages({options.microBatches, p.schedule, static_cast<unsigned>(p.chunks),
                       llvm::to_vector_of<unsigned>(p.layers)}));

  passes.push_back(
      createGroupParameters({static_cast<unsigned>(p.zero), options.offload.optimizer}));
  passes.push_back(createReadWeights());
  passes.push_back(createAccumulateGradients());
  passes.push_back(createFinishSums());
  bool trains = options.cacheLength == 0;
  if (trains) {
    passes.push_back(createAddAdamw());
    const MuonSettings &m = options.muon;
    passes.push_back(createAddMuon({m.momentum, m.nesterov, m.matmulType == "bf16"}));
    passes.push_back(createExpandOrthogonalize(
        {static_cast<unsigned>(m.steps), m.coefficients, m.scale, m.matmulType == "bf16"}));
    passes.push_back(createAddBiasUpdate());
    passes.push_back(createAddLocalUpdate());
  }
  passes.push_back(createAddInitializer({trains}));

  passes.push_back(createSplitReductions({options.strips}));
  passes.push_back(createInsertCopies());
  passes.push_back(createLimitTokens());
  passes.push_back(createFuse());
  passes.push_back(createLimitRows());

  passes.push_back(createBufferize());
  passes.push_back(std::move(assignLibraries));
  passes.push_back(createPairTasks());
  passes.push_back(createOverlapCollectives());
  passes.push_back(createOffload({options.offload.optimizer, options.offload.activations}));
  passes.push_back(createPlanMemory());
  passes.push_back(createVerifyMemory());
  passes.push_back(createVerifyStreams());
  passes.push_back(createVerifyRanks());
  return passes;
}

} // namespace lfc::passes
