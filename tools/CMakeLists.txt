if(LFC_BUILD_COMPILER)
  add_subdirectory(compiler)
endif()
