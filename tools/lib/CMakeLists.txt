set(CMAKE_POSITION_INDEPENDENT_CODE ON) # as the runtime is, whose precompiled header these share

# The compiler carries the text of its targets' descriptions. One may be `like` an earlier one.
set(shipped "")
foreach(vendor cuda rocm musa maca nvcc generic)
  set(path ${PROJECT_SOURCE_DIR}/codegen/targets/${vendor}.yaml)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(READ ${path} text)
  string(APPEND shipped "{\"${vendor}.yaml\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(CONFIGURE OUTPUT compiler/targets/ShippedTargets.inc CONTENT "@shipped@" @ONLY)
lfc_library(lfc_targets compiler/targets)
target_link_libraries(lfc_targets PUBLIC lfc_recipe lfc_device)

lfc_library(lfc_costs planner/costs)
target_link_libraries(lfc_costs PUBLIC lfc_recipe lfc_runtime)

add_library(lfc_recompute_search STATIC compiler/RecomputeSearch.cpp)

# The half of the suite that needs no compiler.
lfc_library(lfc_conformance conformance)
target_link_libraries(lfc_conformance PUBLIC lfc_recipe lfc_runtime)
target_compile_options(lfc_conformance PRIVATE -O0) # mostly templates that run once
target_compile_definitions(lfc_conformance PRIVATE LFC_VERSION="${PROJECT_VERSION}")

lfc_reuse_header(lfc_runtime_header lfc_costs lfc_targets)

if(NOT LFC_BUILD_COMPILER)
  return()
endif()

lfc_library(lfc_report report report/inspect report/pages)
target_link_libraries(lfc_report PUBLIC lfc_costs)
lfc_library(lfc_planner planner)
target_link_libraries(lfc_planner PUBLIC lfc_costs INTERFACE lfc_compiler)
lfc_library(lfc_export export)
target_link_libraries(lfc_export PUBLIC lfc_runtime INTERFACE lfc_compiler)
lfc_library(lfc_staging . conformance/staging)
target_link_libraries(lfc_staging PUBLIC lfc_conformance INTERFACE lfc_find_target)
target_compile_options(lfc_staging PRIVATE -O0)
lfc_reuse_header(lfc_runtime_header lfc_export lfc_report lfc_planner)

unset(CMAKE_POSITION_INDEPENDENT_CODE)
add_subdirectory(compiler)
