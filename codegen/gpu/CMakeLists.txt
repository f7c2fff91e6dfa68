# The compiler carries the text of these headers, so that it needs no files beside it.
foreach(header Prelude Shim TensorCores)
  set(path ${CMAKE_CURRENT_SOURCE_DIR}/embedded/${header}.h)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(READ ${path} text)
  string(REPLACE "#pragma once\n" "" text "${text}")
  file(CONFIGURE OUTPUT ${header}.inc CONTENT "R\"embedded(@text@)embedded\"\n" @ONLY)
endforeach()

lfc_generate(simt/Simt simt/SimtDialect dialect)
lfc_generate(simt/Simt simt/SimtOps op)
add_public_tablegen_target(lfc_simt_generated)

lfc_mlir_library(lfc_codegen_gpu . simt)
add_dependencies(lfc_codegen_gpu lfc_simt_generated)
target_link_libraries(lfc_codegen_gpu PUBLIC lfc_codegen_support)
set_source_files_properties(Emulation.cpp PROPERTIES
  COMPILE_DEFINITIONS LFC_HOST_COMPILER="${CMAKE_CXX_COMPILER}")
set_source_files_properties(Nvvm.cpp PROPERTIES
  COMPILE_DEFINITIONS LFC_CUDA_ROOT="${LFC_CUDA_ROOT}")
