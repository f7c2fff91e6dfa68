add_library(lfc_api SHARED Api.cpp)
target_link_libraries(lfc_api PRIVATE lfc_recipe lfc_runtime)
target_compile_definitions(lfc_api PRIVATE LFC_VERSION="${PROJECT_VERSION}")
target_include_directories(lfc_api INTERFACE $<INSTALL_INTERFACE:${LFC_INSTALL_WITHIN}include>)
target_link_options(lfc_api PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(lfc_api PROPERTIES
  OUTPUT_NAME lfc EXPORT_NAME lfc LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
if(NOT SKBUILD) # a wheel cannot hold links
  set_target_properties(lfc_api PROPERTIES SOVERSION 1)
endif()
