lfc_tablegen(graph/GraphBase.td graph/GraphDialect.h.inc -gen-dialect-decls)
lfc_tablegen(graph/GraphBase.td graph/GraphDialect.cpp.inc -gen-dialect-defs)
lfc_tablegen(graph/GraphBase.td graph/GraphEnums.h.inc -gen-enum-decls)
lfc_tablegen(graph/GraphBase.td graph/GraphEnums.cpp.inc -gen-enum-defs)
lfc_tablegen(graph/GraphBase.td graph/GraphAttrs.h.inc -gen-attrdef-decls)
lfc_tablegen(graph/GraphBase.td graph/GraphAttrs.cpp.inc -gen-attrdef-defs)
lfc_tablegen(graph/GraphBase.td graph/GraphInterfaces.h.inc -gen-op-interface-decls)
lfc_tablegen(graph/GraphBase.td graph/GraphInterfaces.cpp.inc -gen-op-interface-defs)
lfc_tablegen(dist/DistBase.td dist/DistDialect.h.inc -gen-dialect-decls -dialect=dist)
lfc_tablegen(dist/DistBase.td dist/DistDialect.cpp.inc -gen-dialect-defs -dialect=dist)
lfc_tablegen(dist/DistBase.td dist/DistAttrs.h.inc -gen-attrdef-decls -attrdefs-dialect=dist)
lfc_tablegen(dist/DistBase.td dist/DistAttrs.cpp.inc -gen-attrdef-defs -attrdefs-dialect=dist)
lfc_tablegen(dist/DistBase.td dist/DistEnums.h.inc -gen-enum-decls)
lfc_tablegen(dist/DistBase.td dist/DistEnums.cpp.inc -gen-enum-defs)
lfc_tablegen(exec/ExecBase.td exec/ExecEnums.h.inc -gen-enum-decls)
lfc_tablegen(exec/ExecBase.td exec/ExecEnums.cpp.inc -gen-enum-defs)
lfc_tablegen(exec/ExecBase.td exec/ExecDialect.h.inc -gen-dialect-decls -dialect=exec)
lfc_tablegen(exec/ExecBase.td exec/ExecDialect.cpp.inc -gen-dialect-defs -dialect=exec)
foreach(ops graph/StateOps graph/PrimitiveOps graph/CompositeOps graph/ExpertOps graph/MuonOps
            graph/RecurrentOps dist/DistOps exec/ExecOps)
  lfc_tablegen(${ops}.td ${ops}.h.inc -gen-op-decls)
  lfc_tablegen(${ops}.td ${ops}.cpp.inc -gen-op-defs)
endforeach()
add_public_tablegen_target(lfc_dialects_generated)

lfc_mlir_library(lfc_dialects
  dist/Assignment.cpp
  dist/DistOps.cpp
  dist/Mesh.cpp
  dist/Rules.cpp
  exec/ExecOps.cpp
  exec/Memory.cpp
  exec/Programs.cpp
  graph/Activations.cpp
  graph/CompositeOps.cpp
  graph/ExpertOps.cpp
  graph/Fp8.cpp
  graph/Fusion.cpp
  graph/GraphBuilder.cpp
  graph/GraphDialect.cpp
  graph/MicroBatch.cpp
  graph/MuonOps.cpp
  graph/PrimitiveOps.cpp
  graph/RecurrentOps.cpp
  graph/Slicing.cpp
  graph/StateOps.cpp)
add_dependencies(lfc_dialects lfc_dialects_generated)
