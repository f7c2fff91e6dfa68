// What the three dialects' definitions share.

#ifndef LFC_COMMON
#define LFC_COMMON

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

defvar UsesSymbols = DeclareOpInterfaceMethods<SymbolUserOpInterface>;

// Unless it has a format of its own, an op is written as its `syntax`, its attributes and `types`.
class Lfc_Op<Dialect dialect, string mnemonic, list<Trait> traits> : Op<dialect, mnemonic, traits> {
  string syntax = "operands";
  string types = "functional-type(operands, results)";
  let assemblyFormat = syntax # " attr-dict `:` " # types;
}

defvar Capitals = !foreach(i, !range(26), !substr("ABCDEFGHIJKLMNOPQRSTUVWXYZ", i, 1));
class Lfc_Lowercase<string name, string separator> {
  string parted = !foldl(name, Capitals, text, letter, !subst(letter, separator # letter, text));
  string result = !tolower(!substr(parted, !size(separator)));
}

// Cases are numbered in order. In IR, `TanhGelu` is `tanh_gelu`.
class Lfc_Enum<Dialect dialect, string name, string summary, list<string> cases, string separator = "_">
    : I32EnumAttr<name, summary, !foreach(i, !range(cases),
                  I32EnumAttrCase<cases[i], i, Lfc_Lowercase<cases[i], separator>.result>)> {
  let cppNamespace = dialect.cppNamespace;
}

#endif
