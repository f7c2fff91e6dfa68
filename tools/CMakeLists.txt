add_subdirectory(lib)

add_executable(lfc-run lfc-run/Main.cpp)
target_link_libraries(lfc-run PRIVATE lfc_conformance lfc_costs lfc_launch lfc_recipe)
set(definitions LFC_VERSION="${PROJECT_VERSION}" LFC_PYTHON_ROOT="${CMAKE_CURRENT_SOURCE_DIR}/python")
target_compile_definitions(lfc-run PRIVATE ${definitions})

if(NOT LFC_BUILD_COMPILER)
  return()
endif()

add_executable(lfc-opt lfc-opt/Main.cpp)
lfc_use_mlir(lfc-opt)
target_link_libraries(lfc-opt PRIVATE lfc_compiler)

find_package(CLI11 REQUIRED)
lfc_sources(sources lfc)
add_executable(lfc ${sources})
lfc_compile_by_folder(lfc)
target_link_libraries(lfc PRIVATE lfc_export lfc_planner lfc_report lfc_staging CLI11::CLI11)
# These are mostly templates that run once, and take several times as long to optimise.
target_compile_options(lfc PRIVATE -O0)
target_compile_definitions(lfc PRIVATE ${definitions})
add_dependencies(lfc lfc-run)
set_target_properties(lfc lfc-opt PROPERTIES ENABLE_EXPORTS ON) # plugins use the dialects' symbols
