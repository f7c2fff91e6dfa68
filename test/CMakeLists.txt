find_package(GTest REQUIRED)

# A GoogleTest program that CTest runs as one test.
function(lfc_unit_test name)
  cmake_parse_arguments(test "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${test_SOURCES})
  target_link_libraries(${name} PRIVATE ${test_LIBRARIES} GTest::gmock GTest::gtest_main)
  target_compile_options(${name} PRIVATE -O0) # test bodies are slow to optimise and quick to run
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  add_test(NAME ${name} COMMAND ${name})
endfunction()

add_subdirectory(device)
add_subdirectory(runtime)
add_subdirectory(tools)
if(LFC_BUILD_COMPILER)
  add_subdirectory(gpu)
  add_subdirectory(lit)
endif()
