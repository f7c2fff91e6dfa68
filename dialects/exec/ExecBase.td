#ifndef LFC_EXEC_BASE
#define LFC_EXEC_BASE

include "dialects/graph/Common.td"

def Exec_Dialect : Dialect {
  let name = "exec";
  let cppNamespace = "::lfc::exec";
  let summary = "Commands on ranges of memory: the artifact, before its kernels are compiled";
  let description = [{
    Each `func.func` is a task, whose commands run in order. They work on views of buffers, which
    outlive tasks, and of allocations, which do not. Planning gives both an offset in the arena.
  }];
  let dependentDialects = ["::lfc::dist::DistDialect"];
}

def Exec_Action : Lfc_Enum<Exec_Dialect, "Action", "what a step of an entry does",
    ["Run", "Start", "Wait"]>;

#endif
