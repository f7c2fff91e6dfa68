# Only NVIDIA's headers are needed here: its libraries are opened at run time.
target_sources(lfc_device PRIVATE CublasLt.cpp)
target_compile_definitions(lfc_device PRIVATE LFC_HAS_CUBLASLT)
target_include_directories(lfc_device SYSTEM PRIVATE ${LFC_CUDA_ROOT}/include)

find_path(LFC_CUDNN_HEADERS cudnn.h HINTS ${LFC_CUDA_ROOT}/include)
find_path(LFC_CUDNN_FRONTEND_HEADERS cudnn_frontend.h
  HINTS ${PROJECT_BINARY_DIR}/deps/cudnn-frontend/include
        ${PROJECT_SOURCE_DIR}/build/deps/cudnn-frontend/include)
if(LFC_CUDNN_HEADERS AND LFC_CUDNN_FRONTEND_HEADERS AND EXISTS ${LFC_CUDA_ROOT}/bin/nvcc)
  # CudnnOperands.cpp carries this image. The driver compiles its PTX for a chip that is not listed.
  set(image ${CMAKE_CURRENT_BINARY_DIR}/CudnnKernels.fatbin)
  add_custom_command(OUTPUT ${image} VERBATIM
    DEPENDS CudnnKernels.cu CudnnKernels.h ../gpu/base/OnDevice.h
    COMMAND ${LFC_CUDA_ROOT}/bin/nvcc -std=c++17 -O3 -fatbin -I${PROJECT_SOURCE_DIR}
            -gencode arch=compute_80,code=[sm_80,sm_90,sm_100,sm_120,compute_80]
            ${CMAKE_CURRENT_SOURCE_DIR}/CudnnKernels.cu -o ${image})
  add_library(lfc_cudnn OBJECT Cudnn.cpp CudnnOperands.cpp CudnnPlan.cpp ${image})
  set_source_files_properties(CudnnOperands.cpp PROPERTIES
    OBJECT_DEPENDS ${image} COMPILE_DEFINITIONS LFC_CUDNN_KERNELS="${image}")
  target_link_libraries(lfc_cudnn PRIVATE lfc_schema lfc_fmt)
  target_include_directories(lfc_cudnn SYSTEM PRIVATE
    ${LFC_CUDA_ROOT}/include ${LFC_CUDNN_HEADERS} ${LFC_CUDNN_FRONTEND_HEADERS})
  target_compile_definitions(lfc_cudnn PRIVATE
    NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING CUDNN_FRONTEND_SKIP_JSON_LIB)
  target_compile_options(lfc_cudnn PRIVATE -Os) # it runs only to plan and to capture
  target_sources(lfc_device PRIVATE $<TARGET_OBJECTS:lfc_cudnn>)
  target_compile_definitions(lfc_device PRIVATE LFC_HAS_CUDNN)
else()
  message(STATUS "No cudnn.h, cudnn_frontend.h or nvcc: this build cannot run bf16 attention on CUDA")
endif()

find_path(LFC_CUTLASS_HEADERS cutlass/cutlass.h NO_DEFAULT_PATH
  PATHS ${PROJECT_BINARY_DIR}/deps/cutlass ${PROJECT_SOURCE_DIR}/build/deps/cutlass ${CMAKE_PREFIX_PATH}
  PATH_SUFFIXES cutlass_library/source/include)
if(LFC_CUTLASS_HEADERS AND EXISTS ${LFC_CUDA_ROOT}/bin/nvcc AND CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  add_subdirectory(cutlass)
  target_link_libraries(lfc_device PRIVATE lfc_cutlass)
  target_compile_definitions(lfc_device PRIVATE LFC_HAS_CUTLASS)
else()
  message(STATUS "No cutlass.h, nvcc or clang: this build cannot run bf16 experts on CUDA")
endif()
