include "dialects/graph/GraphBase.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Exec_Dialect : Dialect {
  let name = "exec";
  let cppNamespace = "::lfc::exec";
  let summary = "Commands on ranges of memory: the artifact, before its kernels are compiled";
  let description = [{
    Each `func.func` is a task, whose commands run in order. They work on views of buffers, which
    outlive tasks, and of allocations, which do not. Planning gives both an offset in the arena.
  }];
  let dependentDialects = ["::lfc::graph::GraphDialect"];
}

class Exec_Op<string mnemonic, list<Trait> traits = []> : Op<Exec_Dialect, mnemonic, traits>;

defvar UsesSymbols = DeclareOpInterfaceMethods<SymbolUserOpInterface>;

def Exec_Bytes : MemRefRankOf<[I8], [1]>;
def Exec_View : StaticShapeMemRefOf<[F32, BF16, I32, I1]>;

//===-- Declarations --===//

def Exec_BufferOp : Exec_Op<"buffer", [Symbol]> {
  let summary = "Memory that outlives tasks: a state, an input, an output or a constant";
  let arguments = (ins SymbolNameAttr:$sym_name, Graph_MemoryKind:$kind, Graph_Count:$bytes,
                       OptionalAttr<Graph_InputKind>:$input, OptionalAttr<StrAttr>:$stream,
                       OptionalAttr<StrAttr>:$site, OptionalAttr<Graph_OutputKind>:$output,
                       OptionalAttr<ElementsAttr>:$value, OptionalAttr<Graph_Count>:$offset);
  let builders = [OpBuilder<(ins "::llvm::StringRef":$name, "::lfc::graph::MemoryKind":$kind,
                                 "int64_t":$bytes), [{
    build($_builder, $_state, name, kind, bytes, {}, {}, {}, {}, {}, {});
  }]>];
  let assemblyFormat = [{
    $sym_name $kind $bytes (`input` $input^)? (`output` $output^)? (`at` $offset^)? attr-dict
  }];
}

def Exec_ParameterOp : Exec_Op<"parameter", [UsesSymbols]> {
  let summary = "Where a checkpoint's named tensor is stored";
  let description = [{
    It begins at the segment's offset, in f32 elements, in `masters` and in each optimizer buffer.
  }];
  let arguments = (ins Graph_SegmentAttr:$segment, FlatSymbolRefAttr:$masters,
                       DictionaryAttr:$optimizer);
  let assemblyFormat = "$segment `in` $masters `,` $optimizer attr-dict";
}

def Exec_EntryOp : Exec_Op<"entry", [UsesSymbols]> {
  let summary = "An entry point: tasks in order, each with the micro-batch whose inputs it sees";
  let arguments = (ins StrAttr:$name, FlatSymbolRefArrayAttr:$tasks,
                       DenseI64ArrayAttr:$micro_batches);
  let assemblyFormat = "$name $tasks `on` $micro_batches attr-dict";
  let hasVerifier = 1;
}

def Exec_KernelOp : Exec_Op<"kernel", [Symbol, IsolatedFromAbove]> {
  let summary = "A fusion, with the layout of each tensor that it reads and writes";
  let description = [{
    `overwrites[i]` is the input that output i is stored over, or -1. Every view starts at a
    multiple of `alignment` elements from the base of the arena.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, TypeArrayAttr:$inputs, TypeArrayAttr:$outputs,
                       DenseI64ArrayAttr:$overwrites, Graph_Count:$alignment);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = [{
    $sym_name $inputs `->` $outputs `overwrites` $overwrites `alignment` $alignment
    attr-dict-with-keyword $body
  }];
  let hasRegionVerifier = 1;
}

//===-- Memory --===//

def Exec_AddressOp : Exec_Op<"address", [Pure, UsesSymbols]> {
  let summary = "A buffer's bytes";
  let arguments = (ins FlatSymbolRefAttr:$buffer);
  let results = (outs Exec_Bytes:$result);
  let assemblyFormat = "$buffer attr-dict `:` type($result)";
}

def Exec_AllocOp : Exec_Op<"alloc"> {
  let summary = "Bytes that live from the first command that uses them to the last";
  let arguments = (ins Graph_MemoryKind:$kind, OptionalAttr<Graph_Count>:$offset);
  let results = (outs Exec_Bytes:$result);
  let assemblyFormat = "$kind (`at` $offset^)? attr-dict `:` type($result)";
}

def Exec_ViewOp : Exec_Op<"view", [Pure]> {
  let summary = "A strided tensor that begins `offset` bytes into a buffer or an allocation";
  let arguments = (ins Exec_Bytes:$base, Graph_Count:$offset);
  let results = (outs Exec_View:$result);
  let assemblyFormat = "$base `[` $offset `]` attr-dict `:` type($base) `->` type($result)";
  let hasVerifier = 1;
}

//===-- Commands --===//

def Exec_LaunchOp : Exec_Op<"launch", [AttrSizedOperandSegments, UsesSymbols]> {
  let summary = "Runs a kernel";
  let arguments = (ins FlatSymbolRefAttr:$kernel, Variadic<Exec_View>:$inputs,
                       Variadic<Exec_View>:$outputs);
  let assemblyFormat = [{
    $kernel `(` $inputs `)` `->` `(` $outputs `)` attr-dict `:` functional-type($inputs, $outputs)
  }];
}

// A command that goes to the target's library, or with `generated` to a kernel of ours.
class Exec_LibraryOp<string mnemonic, dag own, string format>
    : Exec_Op<mnemonic, [AttrSizedOperandSegments]> {
  let arguments = !con(own, (ins Optional<Exec_Bytes>:$workspace, UnitAttr:$generated));
  let assemblyFormat = format # "(`workspace` $workspace^)? attr-dict `:` type(operands)";
  let hasVerifier = 1;
}

def Exec_GemmOp : Exec_LibraryOp<"gemm",
    (ins Exec_View:$a, Exec_View:$b, Exec_View:$c, Optional<Exec_View>:$bias,
         UnitAttr:$transpose_a, UnitAttr:$transpose_b, UnitAttr:$accumulate),
    "$a `,` $b `->` $c (`bias` $bias^)?"> {
  let summary = "c = op(a) x op(b) [+ bias] [+ c], on matrices";
}

def Exec_AttentionOp : Exec_LibraryOp<"attention",
    (ins Exec_View:$query, Exec_View:$key, Exec_View:$value, Exec_View:$output, Exec_View:$lse,
         Optional<Exec_View>:$random, Graph_AttentionAttr:$settings),
    "$query `,` $key `,` $value `->` $output `,` $lse (`random` $random^)? $settings"> {
  let summary = "`graph.attention` on memory";
}

def Exec_AttentionGradOp : Exec_LibraryOp<"attention_grad",
    (ins Exec_View:$query, Exec_View:$key, Exec_View:$value, Exec_View:$output, Exec_View:$lse,
         Exec_View:$d_output, Exec_View:$d_query, Exec_View:$d_key, Exec_View:$d_value,
         Optional<Exec_View>:$random, Graph_AttentionAttr:$settings),
    [{$query `,` $key `,` $value `,` $output `,` $lse `,` $d_output
      `->` $d_query `,` $d_key `,` $d_value (`random` $random^)? $settings}]> {
  let summary = "`graph.attention_grad` on memory";
}

def Exec_ScatterAddOp : Exec_Op<"scatter_add"> {
  let summary = "`graph.scatter_add` on dense memory, in place";
  let arguments = (ins Exec_View:$rows, Exec_View:$ids, Exec_View:$table,
                       OptionalAttr<Graph_Count>:$skipped_id);
  let assemblyFormat = "$rows `,` $ids `->` $table attr-dict `:` type(operands)";
  let hasVerifier = 1;
}
