#ifndef LFC_EXEC_BASE
#define LFC_EXEC_BASE

include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"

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

def Exec_Action : I32EnumAttr<"Action", "what a step of an entry does", [
  I32EnumAttrCase<"Run", 0, "run">,
  I32EnumAttrCase<"Start", 1, "start">,
  I32EnumAttrCase<"Wait", 2, "wait">]> {
  let cppNamespace = "::lfc::exec";
}

#endif
