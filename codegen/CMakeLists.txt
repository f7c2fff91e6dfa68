lfc_mlir_library(lfc_codegen_support Philox.cpp)

add_subdirectory(gpu)
