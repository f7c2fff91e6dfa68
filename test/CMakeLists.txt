find_package(GTest REQUIRED)

lfc_precompiled_header(lfc_test_header <random> <gmock/gmock.h>)
target_link_libraries(lfc_test_header PRIVATE GTest::gmock)
target_compile_options(lfc_test_header PRIVATE -O0)

# A GoogleTest program that CTest runs as one test.
function(lfc_unit_test name)
  cmake_parse_arguments(test "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${test_SOURCES})
  target_link_libraries(${name} PRIVATE ${test_LIBRARIES} GTest::gmock GTest::gtest_main)
  target_compile_options(${name} PRIVATE -O0) # test bodies are slow to optimise and quick to run
  lfc_compile_by_folder(${name})
  lfc_reuse_header(lfc_test_header ${name})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  add_test(NAME ${name} COMMAND ${name})
endfunction()

add_subdirectory(device)
add_subdirectory(ptx)
add_subdirectory(runtime)
add_subdirectory(tools)
if(LFC_BUILD_COMPILER)
  add_subdirectory(fuzz)
  add_subdirectory(gpu)
  add_subdirectory(lit)
  add_subdirectory(models)
  add_subdirectory(plugin)
endif()
