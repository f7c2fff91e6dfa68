lfc_tablegen(Passes.td Passes.h.inc -gen-pass-decls -name=Lfc)
add_public_tablegen_target(lfc_passes_generated)

lfc_mlir_library(lfc_passes . adapt autodiff expand fusion memory optimizer partition schedule)
add_dependencies(lfc_passes lfc_passes_generated)
target_link_libraries(lfc_passes PUBLIC lfc_dialects)
