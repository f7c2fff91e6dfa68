add_subdirectory(lib)

lfc_sources(sources lfc-run)
add_executable(lfc-run ${sources})
target_link_libraries(lfc-run PRIVATE lfc_conformance lfc_costs lfc_launch lfc_recipe)
set_source_files_properties(lfc-run/Main.cpp lfc/Main.cpp PROPERTIES
  COMPILE_DEFINITIONS LFC_VERSION="${PROJECT_VERSION}")

if(NOT LFC_BUILD_COMPILER)
  return()
endif()

# Both programs turn a recipe into the compiler's options.
add_library(lfc_compilation STATIC lfc/Compilation.cpp)
target_link_libraries(lfc_compilation PUBLIC lfc_compiler lfc_report)
target_compile_options(lfc_compilation PRIVATE -O0)

lfc_sources(sources lfc-opt)
add_executable(lfc-opt ${sources})
lfc_compile_by_folder(lfc-opt)
lfc_use_mlir(lfc-opt)
target_link_libraries(lfc-opt PRIVATE lfc_compilation)

find_package(CLI11 REQUIRED)
lfc_sources(sources lfc)
list(REMOVE_ITEM sources lfc/Compilation.cpp)
add_executable(lfc ${sources} lib/NewFolder.cpp lib/conformance/Checks.cpp
  lib/conformance/Inputs.cpp lib/conformance/Staging.cpp)
target_link_libraries(lfc PRIVATE lfc_compilation lfc_conformance lfc_export lfc_planner CLI11::CLI11)
# These are mostly templates that run once, and take several times as long to optimise.
target_compile_options(lfc PRIVATE -O0)
add_dependencies(lfc lfc-run)
set_target_properties(lfc lfc-opt PROPERTIES ENABLE_EXPORTS ON) # plugins use the dialects' symbols
set_source_files_properties(lfc/Process.cpp PROPERTIES
  COMPILE_DEFINITIONS LFC_PYTHON_ROOT="${CMAKE_CURRENT_SOURCE_DIR}/python")
