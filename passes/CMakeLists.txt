lfc_tablegen(Passes.td Passes.h.inc -gen-pass-decls -name=Lfc)
add_public_tablegen_target(lfc_passes_generated)

lfc_mlir_library(lfc_passes
  BlockUtils.cpp
  Pipeline.cpp
  adapt/ApplyPrecision.cpp
  adapt/MergeProjections.cpp
  adapt/PadVocabulary.cpp
  autodiff/ChooseRecompute.cpp
  autodiff/Derivatives.cpp
  autodiff/Differentiate.cpp
  autodiff/ExpandLossHead.cpp
  fusion/Fuse.cpp
  fusion/InsertCopies.cpp
  fusion/SplitReductions.cpp
  memory/Bufferize.cpp
  memory/KernelTable.cpp
  memory/Placement.cpp
  memory/PlanMemory.cpp
  memory/VerifyMemory.cpp
  optimizer/AccumulateGradients.cpp
  optimizer/AddAdamw.cpp
  optimizer/AddInitializer.cpp
  optimizer/GroupParameters.cpp
  optimizer/Storage.cpp)
add_dependencies(lfc_passes lfc_passes_generated)
target_link_libraries(lfc_passes PUBLIC lfc_dialects)
