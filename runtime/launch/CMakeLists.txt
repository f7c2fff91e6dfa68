# lfc-run carries this library within it, so that it stays one file. mpirun has no sanitizer.
add_library(lfc_loopback MODULE loopback/Bind.cpp)
target_compile_options(lfc_loopback PRIVATE -fno-sanitize=all)
target_link_options(lfc_loopback PRIVATE
  -fno-sanitize=all -s LINKER:--as-needed LINKER:-z,norelro LINKER:-z,noseparate-code)
set(loopback_bytes ${CMAKE_CURRENT_BINARY_DIR}/LoopbackLibrary.inc)
add_custom_command(
  OUTPUT ${loopback_bytes}
  COMMAND ${CMAKE_COMMAND} -DINPUT=$<TARGET_FILE:lfc_loopback> -DOUTPUT=${loopback_bytes}
          -P ${PROJECT_SOURCE_DIR}/cmake/ListBytes.cmake
  DEPENDS lfc_loopback ${PROJECT_SOURCE_DIR}/cmake/ListBytes.cmake)

# What makes a job out of processes. It builds on devices, as GPUs can carry a job's messages.
lfc_sources(sources .)
add_library(lfc_launch STATIC ${sources} ${loopback_bytes})
target_link_libraries(lfc_launch PUBLIC lfc_runtime)
lfc_compile_by_folder(lfc_launch)
