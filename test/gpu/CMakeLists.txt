add_library(lfc_gpu_test_support STATIC
  AttentionKernels.cpp Harness.cpp ScanKernels.cpp Task.cpp TileChain.cpp)
lfc_compile_by_folder(lfc_gpu_test_support)
lfc_use_mlir(lfc_gpu_test_support)
target_link_libraries(lfc_gpu_test_support PRIVATE lfc_codegen lfc_find_target lfc_passes ${CMAKE_DL_LIBS})

target_link_libraries(lfc_gpu_test_support PUBLIC lfc_ptx)

# Harness.h hides MLIR from the tests, which keeps them quick to compile.
lfc_unit_test(gpu_tests
  SOURCES AttentionReference.cpp AttentionRulesTest.cpp AttentionSpillTest.cpp AttentionTest.cpp
          BackendTest.cpp DispatchTest.cpp EmulationTest.cpp Fp8MatmulTest.cpp FusedMatmulTest.cpp
          FusionTest.cpp GemmTest.cpp GroupedGemmTest.cpp LargeIndexTest.cpp PrinterTest.cpp
          ScanTest.cpp ScatterAddTest.cpp Tensor.cpp TiledAttentionTest.cpp TiledMatmulTest.cpp
          TileTest.cpp
  LIBRARIES lfc_gpu_test_support lfc_fmt)
target_compile_definitions(gpu_tests PRIVATE LFC_HOST_COMPILER="${CMAKE_CXX_COMPILER}")
