lfc_mlir_library(lfc_models . blocks objectives families imported driver)
target_link_libraries(lfc_models PUBLIC lfc_dialects nlohmann_json::nlohmann_json)
