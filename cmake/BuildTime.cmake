# Headers that most files without MLIR include, compiled once. A precompiled header serves only
# files with its own flags, so the programs have one and the tests another.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/Precompiled.cpp CONTENT "")

function(lfc_precompiled_header name)
  add_library(${name} OBJECT ${PROJECT_BINARY_DIR}/Precompiled.cpp)
  target_link_libraries(${name} PRIVATE lfc_fmt lfc_schema)
  target_precompile_headers(${name} PRIVATE
    <algorithm> <chrono> <filesystem> <functional> <map> <span> <fmt/format.h> <fmt/ranges.h>
    <runtime/artifact/Artifact_generated.h> ${ARGN})
endfunction()

function(lfc_reuse_header name)
  foreach(target ${ARGN})
    target_precompile_headers(${target} REUSE_FROM ${name})
  endforeach()
endfunction()

# lfc_sources(VARIABLE FOLDER...) lists the C++ files of these folders, but not of those within them.
function(lfc_sources variable)
  list(TRANSFORM ARGN APPEND /*.cpp)
  file(GLOB found RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS ${ARGN})
  list(TRANSFORM found REPLACE "^[.]/" "")
  set(${variable} ${found} PARENT_SCOPE)
endfunction()

# lfc_library(NAME FOLDER...) is a static library of those folders' files.
function(lfc_library name)
  lfc_sources(sources ${ARGN})
  add_library(${name} STATIC ${sources})
  lfc_compile_by_folder(${name})
endfunction()

# Each translation unit pays seconds for its headers, and clang-tidy pays them again. So a target's
# files are compiled a folder at a time, and the private names of one folder must differ.
function(lfc_compile_by_folder)
  foreach(target ${ARGN})
    set_target_properties(${target} PROPERTIES UNITY_BUILD ${LFC_UNITY_BUILD} UNITY_BUILD_MODE GROUP
      UNITY_BUILD_CODE_BEFORE_INCLUDE "// NOLINTNEXTLINE(bugprone-suspicious-include)")
    get_target_property(sources ${target} SOURCES)
    list(FILTER sources INCLUDE REGEX "^[^/$].*[.]cpp$")
    foreach(source ${sources})
      get_filename_component(folder ${target}/${source} DIRECTORY)
      string(MAKE_C_IDENTIFIER ${folder} group)
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
    endforeach()
  endforeach()
endfunction()
