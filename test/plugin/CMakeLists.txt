lfc_tablegen(Toy.td ToyDialect.h.inc -gen-dialect-decls -dialect=toy)
lfc_tablegen(Toy.td ToyDialect.cpp.inc -gen-dialect-defs -dialect=toy)
lfc_tablegen(Toy.td ToyOps.h.inc -gen-op-decls)
lfc_tablegen(Toy.td ToyOps.cpp.inc -gen-op-defs)
add_public_tablegen_target(toy_generated)

# It finds lfc's own code in the program that loads it.
add_library(toy MODULE Toy.cpp)
add_dependencies(toy toy_generated lfc_dialects_generated)
target_link_libraries(toy PRIVATE lfc_mlir)
target_compile_options(toy PRIVATE -O0)
