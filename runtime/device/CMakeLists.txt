find_package(Threads REQUIRED)

add_library(lfc_device STATIC
  Device.cpp
  Extents.cpp
  Rounds.cpp
  Slots.cpp
  gpu/Binding.cpp
  gpu/Blas.cpp
  gpu/Card.cpp
  gpu/Channels.cpp
  gpu/Collectives.cpp
  gpu/Copies.cpp
  gpu/Driver.cpp
  gpu/Gpu.cpp
  gpu/GpuDevice.cpp
  gpu/GpuJob.cpp
  gpu/Libraries.cpp
  gpu/Library.cpp
  gpu/PythonPackages.cpp
  gpu/Stopwatch.cpp
  gpu/Task.cpp
  gpu/Tuner.cpp
  gpu/check/CheckLibraries.cpp
  gpu/check/DropoutMask.cpp
  gpu/check/Image.cpp
  gpu/check/SmallCase.cpp
  host/Arena.cpp
  host/Attention.cpp
  host/AttentionBlocks.cpp
  host/AttentionGrad.cpp
  host/Channels.cpp
  host/Gemm.cpp
  host/GroupedGemm.cpp
  host/HostDevice.cpp
  host/Machine.cpp
  host/Module.cpp
  host/Product.cpp
  host/ScaledGemm.cpp
  host/Sharing.cpp
  host/ThreadPool.cpp)
target_link_libraries(lfc_device
  PUBLIC lfc_ranks lfc_support PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# One source, compiled once for each instruction set. `name` is the VectorRoutines that it defines.
function(lfc_vector_routines name)
  add_library(lfc_${name} OBJECT host/vector/VectorRoutines.cpp)
  target_compile_definitions(lfc_${name} PRIVATE LFC_VECTOR_ROUTINES=${name})
  target_compile_options(lfc_${name} PRIVATE -O2 -ffp-contract=fast ${ARGN})
  target_sources(lfc_device PRIVATE $<TARGET_OBJECTS:lfc_${name}>)
endfunction()
lfc_vector_routines(baselineRoutines)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  lfc_vector_routines(avx2Routines -mavx2 -mfma)
  lfc_vector_routines(avx512Routines -march=x86-64-v4 -mprefer-vector-width=512)
endif()

if(LFC_CUDA_ROOT)
  add_subdirectory(cuda)
else()
  target_sources(lfc_device PRIVATE
    cuda/CublasLtMissing.cpp cuda/CudnnMissing.cpp cuda/CutlassMissing.cpp)
endif()
lfc_compile_by_folder(lfc_device)
