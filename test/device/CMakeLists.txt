add_library(device_test_kernels MODULE Kernels.cpp)

add_library(device_test_support STATIC Program.cpp Reference.cpp)
target_link_libraries(device_test_support PUBLIC lfc_device lfc_targets GTest::gtest)
target_compile_definitions(device_test_support PRIVATE
  TEST_KERNELS="$<TARGET_FILE:device_test_kernels>")
add_dependencies(device_test_support device_test_kernels)

lfc_unit_test(host_device_test
  SOURCES Allocations.cpp HostAttentionTest.cpp HostDeviceTest.cpp HostGemmTest.cpp
    HostGroupedGemmTest.cpp ModelledPairs.cpp
  LIBRARIES device_test_support)
# Its vectors are wider than the target's, and only its own functions pass them.
set_source_files_properties(ModelledPairs.cpp PROPERTIES
  COMPILE_OPTIONS "-O1;-Wno-psabi" SKIP_PRECOMPILE_HEADERS ON)

# It has its own main, in which it becomes a rank.
add_executable(ranks_test CollectivesTest.cpp ExpertRoundsTest.cpp RanksMain.cpp RanksTest.cpp)
target_link_libraries(ranks_test PRIVATE device_test_support lfc_launch)
target_compile_options(ranks_test PRIVATE -O1) # it checks millions of elements
set_target_properties(ranks_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
find_program(LFC_MPIRUN NAMES mpirun.openmpi mpirun REQUIRED)
add_test(NAME host_ranks_test COMMAND ${LFC_MPIRUN} --allow-run-as-root --oversubscribe
  --mca btl self,vader --mca oob_tcp_if_include lo -n 6 $<TARGET_FILE:ranks_test>)

function(lfc_abort_test name output)
  add_test(NAME ${name} COMMAND sh -c "\"$@\"; echo status $?" sh $<TARGET_FILE:ranks_test> ${ARGN})
  set_tests_properties(${name} PROPERTIES PASS_REGULAR_EXPRESSION "^rank 4: ${output}\n$")
endfunction()
lfc_abort_test(host_abort_test "a planted failure\nstatus 7" --fail)

# Built on request, where both libraries are installed; see docs/devices.md.
find_library(LFC_ONEDNN dnnl)
find_library(LFC_OPENBLAS openblas)
find_path(LFC_ONEDNN_HEADERS dnnl.h)
if(LFC_ONEDNN AND LFC_OPENBLAS AND LFC_ONEDNN_HEADERS)
  add_executable(gemm-benchmark EXCLUDE_FROM_ALL GemmBenchmark.cpp)
  target_link_libraries(gemm-benchmark PRIVATE lfc_device ${LFC_ONEDNN} ${LFC_OPENBLAS})
endif()

if(LFC_CUDA_ROOT)
  add_subdirectory(mock)
  lfc_unit_test(cuda_device_test SOURCES CudaDeviceTest.cpp CudaSpeedTest.cpp
    LIBRARIES device_test_support mock_cuda mock_cublas)
  if(TARGET lfc_cutlass)
    target_sources(cuda_device_test PRIVATE CudaGroupedGemmTest.cpp)
  endif()
  # It has its own main, and the name by which the runtime finds the program that tries kernels.
  add_executable(replacement_test ReplacementTest.cpp)
  target_link_libraries(replacement_test PRIVATE device_test_support GTest::gmock mock_cuda mock_cublas)
  target_compile_options(replacement_test PRIVATE -O0)
  set_target_properties(replacement_test PROPERTIES
    OUTPUT_NAME lfc-run RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/replacement_test)
  add_test(NAME replacement_test COMMAND replacement_test)
  lfc_unit_test(library_check_test SOURCES LibraryCheckTest.cpp
    LIBRARIES device_test_support mock_cuda mock_cublas)
  if(TARGET lfc_cudnn)
    target_link_libraries(library_check_test PRIVATE mock_cudart mock_cudnn)
    set_source_files_properties(LibraryCheckTest.cpp PROPERTIES COMPILE_DEFINITIONS WITH_MOCK_CUDNN)
  endif()
  if(TARGET mock_nccl)
    target_link_libraries(ranks_test PRIVATE mock_cuda mock_nccl)
    target_compile_definitions(ranks_test PRIVATE WITH_MOCK_GPUS)
    add_test(NAME cuda_ranks_test COMMAND ranks_test --gpus)
    lfc_abort_test(cuda_abort_test "a planted failure\nstatus 7" --fail --gpus)
    lfc_abort_test(cuda_link_test "[^\n]* lost a link [^\n]*\nstatus 1" --break-link --gpus)
  endif()
  if(TARGET lfc_cudnn)
    lfc_unit_test(cuda_attention_test SOURCES CudaAttentionTest.cpp
      LIBRARIES device_test_support mock_cuda mock_cudart mock_cudnn)
  endif()
  if(TARGET deviceless_cudnn)
    lfc_unit_test(cudnn_planning_test SOURCES CudnnPlanningTest.cpp
      LIBRARIES device_test_support mock_cuda mock_cudart deviceless_cudnn)
  endif()
endif()
