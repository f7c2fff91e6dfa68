add_executable(print-hybrid PrintHybrid.cpp)
lfc_use_mlir(print-hybrid)
target_link_libraries(print-hybrid PRIVATE lfc_models)
