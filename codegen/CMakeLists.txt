find_program(LFC_LINKER ld.lld HINTS ${LLVM_TOOLS_BINARY_DIR} REQUIRED)
lfc_mlir_library(lfc_codegen_support .)
set_source_files_properties(SharedObject.cpp PROPERTIES
  COMPILE_DEFINITIONS LFC_LINKER="${LFC_LINKER}")

add_subdirectory(gpu)

lfc_mlir_library(lfc_codegen artifact cpu fusion gpu/attention gpu/plain targets
                 tiles tiles/attention tiles/matmul tiles/scan)
target_link_libraries(lfc_codegen PUBLIC lfc_codegen_gpu lfc_dialects lfc_schema)
