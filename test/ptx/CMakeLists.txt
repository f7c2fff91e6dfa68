# Apart, since the stand-in for the driver uses it too.
add_library(lfc_tensor_map STATIC TensorMap.cpp)
set_target_properties(lfc_tensor_map PROPERTIES POSITION_INDEPENDENT_CODE ON)

lfc_sources(sources .)
list(FILTER sources EXCLUDE REGEX "^(TensorMap|RunPtx|.*Test)[.]cpp$")
add_library(lfc_ptx STATIC ${sources})
lfc_compile_by_folder(lfc_ptx)
target_link_libraries(lfc_ptx PUBLIC lfc_tensor_map lfc_fmt)
target_compile_options(lfc_ptx PRIVATE -O2) # in any build, as it runs millions of instructions

add_executable(run-ptx RunPtx.cpp)
target_link_libraries(run-ptx PRIVATE lfc_ptx)
set_target_properties(run-ptx PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

lfc_unit_test(ptx_tests SOURCES InterpreterTest.cpp LIBRARIES lfc_ptx)
