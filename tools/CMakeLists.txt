set(CMAKE_POSITION_INDEPENDENT_CODE ON) # as the runtime is

# Programs link it statically, so that lfc-run needs few libraries on the machine that trains.
# Debian's archive cannot go into a shared library.
find_library(LFC_YAML_CPP NAMES libyaml-cpp.a yaml-cpp REQUIRED)
find_library(LFC_YAML_CPP_SHARED yaml-cpp REQUIRED)
set(yaml $<IF:$<STREQUAL:$<TARGET_PROPERTY:TYPE>,SHARED_LIBRARY>,${LFC_YAML_CPP_SHARED},${LFC_YAML_CPP}>)

add_library(lfc_recipe STATIC
  recipe/Keys.cpp
  recipe/NearestKey.cpp
  recipe/Node.cpp
  recipe/Optimizer.cpp
  recipe/Readers.cpp
  recipe/Recipe.cpp
  recipe/Scalars.cpp
  recipe/Tuning.cpp
  recipe/Value.cpp)
target_link_libraries(lfc_recipe PUBLIC lfc_fmt PRIVATE ${yaml})

# The compiler carries the text of its targets' descriptions. One may be `like` an earlier one.
set(shipped "")
foreach(vendor cuda rocm musa maca nvcc generic)
  set(path ${PROJECT_SOURCE_DIR}/codegen/targets/${vendor}.yaml)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(READ ${path} text)
  string(APPEND shipped "{\"${vendor}.yaml\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(CONFIGURE OUTPUT ShippedTargets.inc CONTENT "@shipped@" @ONLY)
add_library(lfc_targets STATIC
  targets/DescriptionKeys.cpp targets/Descriptions.cpp targets/Probe.cpp)
target_link_libraries(lfc_targets PUBLIC lfc_recipe lfc_device)

add_library(lfc_costs STATIC
  costs/Calibration.cpp
  costs/Cluster.cpp
  costs/Messages.cpp
  costs/Playback.cpp
  costs/Prediction.cpp
  costs/Traffic.cpp
  costs/Work.cpp)
target_link_libraries(lfc_costs PUBLIC lfc_recipe lfc_runtime)

add_library(lfc_recompute_search STATIC compiler/RecomputeSearch.cpp)

set_source_files_properties(run/Main.cpp driver/Main.cpp PROPERTIES
  COMPILE_DEFINITIONS LFC_VERSION="${PROJECT_VERSION}")

# The half of the suite that needs no compiler.
add_library(lfc_conformance STATIC
  conformance/Manifest.cpp conformance/Results.cpp conformance/Suite.cpp conformance/Trial.cpp)
target_link_libraries(lfc_conformance PUBLIC lfc_recipe lfc_runtime)
target_compile_options(lfc_conformance PRIVATE -O0) # as for the driver's templates below
target_compile_definitions(lfc_conformance PRIVATE LFC_VERSION="${PROJECT_VERSION}")
lfc_compile_by_folder(lfc_conformance)

add_executable(lfc-run run/Check.cpp run/Main.cpp)
target_link_libraries(lfc-run PRIVATE lfc_conformance lfc_costs lfc_launch lfc_recipe)

lfc_reuse_header(lfc_runtime_header lfc_costs lfc_recipe lfc_targets)
lfc_compile_by_folder(lfc_costs lfc_recipe lfc_targets)

add_subdirectory(api)

if(NOT LFC_BUILD_COMPILER)
  return()
endif()

add_library(lfc_insight STATIC
  inspect/Facts.cpp
  inspect/Groups.cpp
  inspect/Json.cpp
  inspect/MemoryCurve.cpp
  inspect/Page.cpp
  inspect/Table.cpp
  inspect/Timeline.cpp
  pages/Chart.cpp
  pages/Html.cpp
  report/History.cpp
  report/Report.cpp)
target_link_libraries(lfc_insight PUBLIC lfc_costs)
add_library(lfc_plan STATIC plan/Estimate.cpp plan/Layouts.cpp plan/Search.cpp)
target_link_libraries(lfc_plan PUBLIC lfc_costs INTERFACE lfc_compiler)
lfc_reuse_header(lfc_runtime_header lfc_insight lfc_plan)
lfc_compile_by_folder(lfc_insight lfc_plan)

unset(CMAKE_POSITION_INDEPENDENT_CODE)
add_subdirectory(compiler)

find_package(CLI11 REQUIRED)
add_executable(lfc
  conformance/Checks.cpp
  conformance/Inputs.cpp
  conformance/Staging.cpp
  driver/Commands.cpp
  driver/Compilation.cpp
  driver/Data.cpp
  driver/EarlierTokens.cpp
  driver/Export.cpp
  driver/Import.cpp
  driver/Inference.cpp
  driver/Main.cpp
  driver/Model.cpp
  driver/NewFolder.cpp
  driver/Planning.cpp
  driver/Prepare.cpp
  driver/Process.cpp
  driver/Serving.cpp
  driver/Splits.cpp
  driver/Stage.cpp
  driver/Targets.cpp
  driver/TokenCache.cpp
  driver/TokenizerFolder.cpp
  driver/Trained.cpp
  driver/TrainedTokens.cpp
  driver/Upgrade.cpp)
target_link_libraries(lfc PRIVATE lfc_compiler lfc_conformance lfc_insight lfc_plan CLI11::CLI11)
add_dependencies(lfc lfc-run)
set_source_files_properties(driver/Process.cpp PROPERTIES
  COMPILE_DEFINITIONS LFC_PYTHON_ROOT="${CMAKE_CURRENT_SOURCE_DIR}/python")
# These are mostly templates that run once, and take several times as long to optimise.
set_source_files_properties(driver/Export.cpp driver/Import.cpp driver/Inference.cpp
  driver/Main.cpp driver/Planning.cpp driver/Prepare.cpp driver/Serving.cpp
  driver/EarlierTokens.cpp driver/Splits.cpp
  conformance/Checks.cpp conformance/Inputs.cpp conformance/Staging.cpp PROPERTIES COMPILE_OPTIONS -O0)

