find_program(LFC_LIT lit HINTS ${LLVM_TOOLS_BINARY_DIR} REQUIRED)
add_test(NAME lit
  COMMAND ${LFC_LIT} --succinct --verbose --no-progress-bar ${CMAKE_CURRENT_SOURCE_DIR}
          -Dprograms=${CMAKE_RUNTIME_OUTPUT_DIRECTORY} -Dllvm_programs=${LLVM_TOOLS_BINARY_DIR}
          -Dscratch=${CMAKE_CURRENT_BINARY_DIR} -Dcuda=${LFC_CUDA_ROOT})
