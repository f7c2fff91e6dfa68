set(CMAKE_POSITION_INDEPENDENT_CODE ON) # for liblfc.so

find_program(LFC_FLATC flatc REQUIRED)
set(schema_header ${CMAKE_CURRENT_BINARY_DIR}/artifact/Artifact_generated.h)
add_custom_command(
  OUTPUT ${schema_header}
  COMMAND ${LFC_FLATC} --cpp --cpp-std c++17 --scoped-enums --gen-object-api --reflect-types
          -o ${CMAKE_CURRENT_BINARY_DIR}/artifact ${CMAKE_CURRENT_SOURCE_DIR}/artifact/Artifact.fbs
  DEPENDS artifact/Artifact.fbs)
add_library(lfc_schema INTERFACE ${schema_header})

add_library(lfc_fmt STATIC support/Fmt.cpp)
target_include_directories(lfc_fmt SYSTEM PUBLIC
  $<TARGET_PROPERTY:fmt::fmt-header-only,INTERFACE_INCLUDE_DIRECTORIES>)

add_library(lfc_support STATIC
  support/Cache.cpp support/File.cpp support/Hash.cpp support/Interruption.cpp support/Json.cpp
  support/Log.cpp support/Subprocess.cpp)
target_link_libraries(lfc_support PUBLIC lfc_fmt nlohmann_json::nlohmann_json)

lfc_library(lfc_artifact artifact)
target_link_libraries(lfc_artifact PUBLIC lfc_schema lfc_support)

add_subdirectory(ranks)
add_subdirectory(device)

# Everything above the Device interface.
lfc_library(lfc_runtime checkpoint data generate profile rollouts serve step train weights)
target_link_libraries(lfc_runtime PUBLIC lfc_device)
add_subdirectory(launch)

# Programs link it statically, so that lfc-run needs few libraries on the machine that trains.
# Debian's archive cannot go into a shared library.
find_library(LFC_YAML_CPP NAMES libyaml-cpp.a yaml-cpp REQUIRED)
find_library(LFC_YAML_CPP_SHARED yaml-cpp REQUIRED)
set(yaml $<IF:$<STREQUAL:$<TARGET_PROPERTY:TYPE>,SHARED_LIBRARY>,${LFC_YAML_CPP_SHARED},${LFC_YAML_CPP}>)
lfc_library(lfc_recipe recipe)
target_link_libraries(lfc_recipe PUBLIC lfc_fmt PRIVATE ${yaml})

add_subdirectory(api)

lfc_precompiled_header(lfc_runtime_header)
lfc_reuse_header(lfc_runtime_header
  lfc_artifact lfc_device lfc_launch lfc_ranks lfc_recipe lfc_runtime)
