#include "passes/Pipeline.h"

namespace lfc::passes {

std::vector<Stage> buildPipeline(const PipelineOptions &options,
                                 std::unique_ptr<mlir::Pass> assignLibraries) {
  std::vector<Stage> stages;
  auto add = [&](std::unique_ptr<mlir::Pass> pass, bool runs = true) {
    stages.push_back({std::move(pass), runs});
  };
  const Parallelism &p = options.parallel;
  const MuonSettings &m = options.optimization.muon;
  const Lora l = options.lora.value_or(Lora());
  bool trains = options.trains, adapts = options.lora.has_value();

  add(createVerifyModel(), options.verifiesModel);
  add(createVerifyRules());
  add(createFreezeModel({l.nf4}), adapts || !trains);
  add(createApplyLora({l.rank, l.alpha, llvm::to_vector(l.targets), l.dropout, l.localLayers,
                       l.localLr, l.localLrRatio, options.sideCount}),
      adapts);
  add(createTrainTokens({llvm::to_vector(l.tokens)}), !l.tokens.empty());
  add(createApplyOptimizerRules(options.optimization), trains); // which may match the adapters
  add(createAddReference());

  add(createBuildMesh({p.dp, p.tp, p.sequence, p.tpY, p.pp, p.cp, p.cpMode, p.cpWindow, p.ep}));
  add(createMergeProjections());
  add(createPadVocabulary());
  add(createShardParameters());
  add(createApplyPrecision({options.bf16}));
  add(createDifferentiate());

  add(createPropagateShardings());
  add(createLowerReshards());
  add(createVerifyShardings());
  add(createLocalize());

  add(createFoldAdapters({options.joinsAdapters}));
  add(createAddKvCache({!options.rewinds}));
  add(createAddRecurrentState());
  add(createAddCacheTasks());
  add(createExpandPrefixSums());
  add(createExpandRowMoves());
  add(createExpandExperts({options.expertReserve, options.joinsAdapters}));
  add(createChooseRecompute({options.recompute.mode, llvm::to_vector(options.recompute.layers)}));
  add(createNarrowAcrossScans());
  add(createExpandLossHead({options.logitChunkBytes}));
  add(createExpandAttention());
  add(createExpandConvolutions());
  add(createExpandScans(options.scans));
  add(createExpandDeltaRules(options.deltaRules));
  add(createExpandComposites());
  add(createAdvanceWeightGradients());
  add(createHideExchanges());
  add(createSliceMatmuls({static_cast<unsigned>(p.tpSlices)}));
  add(createPackCollectives());
  add(createApplyFp8(options.fp8));
  add(createCutStages({options.microBatches, p.schedule, static_cast<unsigned>(p.chunks),
                       llvm::to_vector_of<unsigned>(p.layers)}));

  add(createGroupParameters(
      {static_cast<unsigned>(p.zero), options.offload.optimizer, options.optimization.packsState}));
  add(createReadWeights());
  add(createAccumulateGradients());
  add(createFinishSums());
  add(createAddAdamw(), trains);
  add(createAddMuon({m.momentum, m.nesterov, m.matmulType == "bf16"}), trains);
  add(createExpandOrthogonalize(
          {static_cast<unsigned>(m.steps), m.coefficients, m.scale, m.matmulType == "bf16"}),
      trains);
  add(createAddBiasUpdate(), trains);
  add(createAddLocalUpdate(), trains);
  add(createAddInitializer({trains}));
  add(createStoreFp8Weights({options.microBatches}), !options.fp8.scaling.empty());

  add(createSplitReductions({options.strips}));
  add(createInsertCopies());
  add(createLimitTokens());
  add(createFuse());
  add(createLimitRows());

  add(createBufferize());
  add(createFuseMatmuls(), options.bf16);
  add(std::move(assignLibraries));
  add(createPairTasks());
  add(createOverlapCollectives());
  add(createOffload({options.offload.optimizer, options.offload.activations}));
  add(createPlanMemory());
  add(createVerifyMemory());
  add(createVerifyStreams());
  add(createVerifyRanks());
  return stages;
}

} // namespace lfc::passes
