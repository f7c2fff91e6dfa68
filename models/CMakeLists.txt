lfc_mlir_library(lfc_models . blocks families objectives)
target_link_libraries(lfc_models PUBLIC lfc_dialects)
