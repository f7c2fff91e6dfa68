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
lfc_sources(sources compiler/targets)
add_library(lfc_targets STATIC ${sources})
target_link_libraries(lfc_targets PUBLIC lfc_recipe lfc_device)

lfc_sources(sources planner/costs)
add_library(lfc_costs STATIC ${sources})
target_link_libraries(lfc_costs PUBLIC lfc_recipe lfc_runtime)

add_library(lfc_recompute_search STATIC compiler/RecomputeSearch.cpp)

# The half of the suite that needs no compiler.
lfc_sources(sources conformance)
add_library(lfc_conformance STATIC ${sources})
target_link_libraries(lfc_conformance PUBLIC lfc_recipe lfc_runtime)
target_compile_options(lfc_conformance PRIVATE -O0) # mostly templates that run once
target_compile_definitions(lfc_conformance PRIVATE LFC_VERSION="${PROJECT_VERSION}")

lfc_reuse_header(lfc_runtime_header lfc_costs lfc_targets)
lfc_compile_by_folder(lfc_conformance lfc_costs lfc_targets)

if(NOT LFC_BUILD_COMPILER)
  return()
endif()

lfc_sources(sources report report/inspect report/pages)
add_library(lfc_report STATIC ${sources})
target_link_libraries(lfc_report PUBLIC lfc_costs)
lfc_sources(sources planner)
add_library(lfc_planner STATIC ${sources})
target_link_libraries(lfc_planner PUBLIC lfc_costs INTERFACE lfc_compiler)
lfc_sources(sources export)
add_library(lfc_export STATIC ${sources})
target_link_libraries(lfc_export PUBLIC lfc_runtime INTERFACE lfc_compiler)
lfc_sources(sources . conformance/staging)
add_library(lfc_staging STATIC ${sources})
target_link_libraries(lfc_staging PUBLIC lfc_conformance INTERFACE lfc_find_target)
target_compile_options(lfc_staging PRIVATE -O0)
lfc_reuse_header(lfc_runtime_header lfc_export lfc_report lfc_planner)
lfc_compile_by_folder(lfc_export lfc_report lfc_planner lfc_staging)

unset(CMAKE_POSITION_INDEPENDENT_CODE)
add_subdirectory(compiler)
