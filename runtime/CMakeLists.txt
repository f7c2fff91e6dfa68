find_program(LFC_FLATC flatc REQUIRED)
set(schema_header ${CMAKE_CURRENT_BINARY_DIR}/artifact/Artifact_generated.h)
add_custom_command(
  OUTPUT ${schema_header}
  COMMAND ${LFC_FLATC} --cpp --cpp-std c++17 --scoped-enums --gen-object-api
          -o ${CMAKE_CURRENT_BINARY_DIR}/artifact ${CMAKE_CURRENT_SOURCE_DIR}/artifact/Artifact.fbs
  DEPENDS artifact/Artifact.fbs)
add_library(lfc_schema INTERFACE ${schema_header})

add_subdirectory(device)
