# Stand-ins for NVIDIA's libraries. Each bears the real one's soname, so in a program that links
# it, that is what dlopen finds.
function(lfc_mock_library target name version)
  add_library(${target} SHARED ${ARGN})
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${name} SOVERSION ${version} LIBRARY_OUTPUT_DIRECTORY ${target})
  target_include_directories(${target} SYSTEM PRIVATE ${LFC_CUDA_ROOT}/include)
  target_compile_options(${target} PRIVATE -O1)
  target_link_options(${target} INTERFACE LINKER:--no-as-needed)
  if(NOT target STREQUAL mock_cuda)
    target_link_libraries(${target} PRIVATE mock_cuda)
  endif()
endfunction()

file(STRINGS ${LFC_CUDA_ROOT}/include/cuda.h version REGEX "#define CUDA_VERSION ")
string(REGEX MATCH "[0-9][0-9]" cuda_major "${version}")

lfc_mock_library(mock_cuda cuda 1 Driver.cpp DriverStubs.cpp)
target_compile_definitions(mock_cuda PRIVATE TEST_KERNELS="$<TARGET_FILE:device_test_kernels>")
lfc_mock_library(mock_cublas cublasLt ${cuda_major} CublasLt.cpp)
if(TARGET lfc_cudnn)
  lfc_mock_library(mock_cudart cudart ${cuda_major} Runtime.cpp)
  lfc_mock_library(mock_cudnn cudnn 9 Cudnn.cpp CudnnGraph.cpp)
  target_include_directories(mock_cudnn SYSTEM PRIVATE ${LFC_CUDNN_HEADERS})

  find_library(LFC_CUDNN_GRAPH cudnn_graph HINTS ${LFC_CUDA_ROOT}/lib64)
  if(LFC_CUDNN_GRAPH)
    lfc_mock_library(deviceless_cudnn cudnn 9 DevicelessCudnn.cpp)
    target_include_directories(deviceless_cudnn SYSTEM PRIVATE ${LFC_CUDNN_HEADERS})
    target_link_options(deviceless_cudnn PRIVATE LINKER:--no-as-needed)
    target_link_libraries(deviceless_cudnn PRIVATE ${LFC_CUDNN_GRAPH} ${CMAKE_DL_LIBS})
  endif()
endif()
