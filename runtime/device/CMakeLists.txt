find_package(Threads REQUIRED)

lfc_sources(sources . backends gpu gpu/base gpu/check host)
add_library(lfc_device STATIC ${sources} cuda/Missing.cpp)
target_link_libraries(lfc_device
  PUBLIC lfc_artifact lfc_ranks PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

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
endif()
lfc_compile_by_folder(lfc_device)
