add_library(lfc_find_target STATIC FindTarget.cpp)
target_link_libraries(lfc_find_target PUBLIC lfc_targets PRIVATE lfc_codegen)

lfc_sources(sources .)
list(REMOVE_ITEM sources FindTarget.cpp RecomputeSearch.cpp)
add_library(lfc_compiler STATIC ${sources})
lfc_compile_by_folder(lfc_compiler)
lfc_use_mlir(lfc_compiler)
target_compile_definitions(lfc_compiler PRIVATE LFC_VERSION="${PROJECT_VERSION}")
target_link_libraries(lfc_compiler
  PUBLIC lfc_codegen lfc_find_target lfc_models lfc_passes lfc_recompute_search lfc_fmt)
