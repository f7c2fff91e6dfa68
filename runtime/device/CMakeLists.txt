find_package(Threads REQUIRED)

lfc_sources(sources . backends gpu gpu/base gpu/check host)
add_library(lfc_device STATIC ${sources} cuda/Missing.cpp)
target_link_libraries(lfc_device
  PUBLIC lfc_artifact lfc_ranks PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# A source is compiled once for each instruction set. `name` is the table that it then defines.
function(lfc_vector_routines name source)
  add_library(lfc_${name} OBJECT host/vector/${source}.cpp)
  target_compile_definitions(lfc_${name} PRIVATE LFC_VECTOR_ROUTINES=${name})
  target_compile_options(lfc_${name} PRIVATE -O2 -ffp-contract=fast ${ARGN})
  target_sources(lfc_device PRIVATE $<TARGET_OBJECTS:lfc_${name}>)
endfunction()
lfc_vector_routines(baselineRoutines VectorRoutines)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 -march=x86-64-v4 -mprefer-vector-width=512)
  lfc_vector_routines(avx2Routines VectorRoutines -mavx2 -mfma)
  lfc_vector_routines(avx512Routines VectorRoutines ${avx512})
  lfc_vector_routines(avx512Pairs Avx512Pairs ${avx512} -mavx512bf16)
endif()

if(LFC_CUDA_ROOT)
  add_subdirectory(cuda)
endif()
lfc_compile_by_folder(lfc_device)
