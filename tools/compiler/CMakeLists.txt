add_library(lfc_find_target STATIC FindTarget.cpp)
target_link_libraries(lfc_find_target PUBLIC lfc_targets PRIVATE lfc_codegen)

lfc_mlir_library(lfc_compiler Batching.cpp Compiler.cpp Footprint.cpp SizeChecks.cpp Survey.cpp)
set_source_files_properties(Compiler.cpp PROPERTIES
  COMPILE_DEFINITIONS LFC_VERSION="${PROJECT_VERSION}")
target_link_libraries(lfc_compiler
  PUBLIC lfc_codegen lfc_find_target lfc_models lfc_passes lfc_recompute_search lfc_fmt)

add_executable(lfc-opt OptMain.cpp)
lfc_use_mlir(lfc-opt)
target_link_libraries(lfc-opt PRIVATE lfc_codegen lfc_find_target lfc_passes)
