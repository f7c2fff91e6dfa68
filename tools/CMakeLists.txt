add_subdirectory(lib)

lfc_sources(sources lfc-run)
add_executable(lfc-run ${sources})
target_link_libraries(lfc-run PRIVATE lfc_conformance lfc_costs lfc_launch lfc_recipe)
set_source_files_properties(lfc-run/Main.cpp lfc/Main.cpp PROPERTIES
  COMPILE_DEFINITIONS LFC_VERSION="${PROJECT_VERSION}")

if(NOT LFC_BUILD_COMPILER)
  return()
endif()

add_executable(lfc-opt lfc-opt/Main.cpp)
lfc_use_mlir(lfc-opt)
set_target_properties(lfc-opt PROPERTIES ENABLE_EXPORTS ON)
target_link_libraries(lfc-opt PRIVATE lfc_codegen lfc_find_target lfc_passes)

find_package(CLI11 REQUIRED)
lfc_sources(sources lfc)
add_executable(lfc ${sources} lib/NewFolder.cpp lib/conformance/Checks.cpp
  lib/conformance/Inputs.cpp lib/conformance/Staging.cpp)
target_link_libraries(lfc PRIVATE lfc_compiler lfc_conformance lfc_export lfc_report lfc_planner
  CLI11::CLI11)
# These are mostly templates that run once, and take several times as long to optimise.
target_compile_options(lfc PRIVATE -O0)
add_dependencies(lfc lfc-run)
set_source_files_properties(lfc/Process.cpp PROPERTIES
  COMPILE_DEFINITIONS LFC_PYTHON_ROOT="${CMAKE_CURRENT_SOURCE_DIR}/python")
