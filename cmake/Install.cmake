# A wheel has the programs beside its Python, and the rest in its package.
if(SKBUILD)
  set(programs ${SKBUILD_SCRIPTS_DIR})
  set(python ${SKBUILD_DATA_DIR}/share/lfc/python)
else()
  set(programs bin)
  set(python share/lfc/python)
  install(DIRECTORY tools/python/lfc DESTINATION ${python} FILES_MATCHING PATTERN *.py
    PATTERN __pycache__ EXCLUDE)
endif()
install(FILES tools/python/__main__.py tools/python/requirements.txt
  tools/python/requirements-eval.txt DESTINATION ${python})

install(TARGETS lfc-run DESTINATION ${programs})
if(LFC_BUILD_COMPILER)
  # They find LLVM where the build did.
  set_target_properties(lfc lfc-opt PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS lfc lfc-opt DESTINATION ${programs})
endif()

include(CMakePackageConfigHelpers)
install(TARGETS lfc_api EXPORT lfc DESTINATION ${LFC_INSTALL_WITHIN}lib)
install(FILES runtime/api/lfc.h DESTINATION ${LFC_INSTALL_WITHIN}include)
install(EXPORT lfc NAMESPACE lfc:: FILE lfcConfig.cmake DESTINATION ${LFC_INSTALL_WITHIN}lib/cmake/lfc)
write_basic_package_version_file(lfcConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/lfcConfigVersion.cmake DESTINATION ${LFC_INSTALL_WITHIN}lib/cmake/lfc)
