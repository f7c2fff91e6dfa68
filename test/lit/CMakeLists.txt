# It links nothing: the program that loads it has every symbol.
add_library(lfc_test_plugin MODULE plugin/Plugin.cpp)
target_include_directories(lfc_test_plugin SYSTEM PRIVATE ${MLIR_INCLUDE_DIRS} ${LLVM_INCLUDE_DIRS})
target_compile_options(lfc_test_plugin PRIVATE -O0)
add_dependencies(lfc_test_plugin lfc_dialects_generated)

find_program(LFC_LIT lit HINTS ${LLVM_TOOLS_BINARY_DIR} REQUIRED)
add_test(NAME lit
  COMMAND ${LFC_LIT} --succinct --verbose --no-progress-bar ${CMAKE_CURRENT_SOURCE_DIR}
          -Dprograms=${CMAKE_RUNTIME_OUTPUT_DIRECTORY} -Dllvm_programs=${LLVM_TOOLS_BINARY_DIR}
          -Dscratch=${CMAKE_CURRENT_BINARY_DIR} -Dcuda=${LFC_CUDA_ROOT}
          -Dplugin=$<TARGET_FILE:lfc_test_plugin>)
