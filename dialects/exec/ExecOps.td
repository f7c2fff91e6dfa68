include "dialects/dist/DistBase.td"
include "dialects/exec/ExecBase.td"
include "dialects/graph/Rules.td"

class Exec_Op<string mnemonic, list<Trait> traits = []> : Lfc_Op<Exec_Dialect, mnemonic, traits> {
  let types = "type(operands)";
}

def Exec_Bytes : MemRefRankOf<[I8], [1]>;
def Exec_View : StaticShapeMemRefOf<[F32, BF16, F8E4M3FN, I32, I8, I1]>;

//===-- Declarations --===//

def Exec_BufferOp : Exec_Op<"buffer", [Symbol]> {
  let summary = "Memory that outlives tasks: a state, an input, an output or a constant";
  let description = [{
    An input has its `graph.input`'s name and `type`, and is `batched` if each micro-batch has its
    own. A `second` input is for the second micro-batch of a task that has two. A `host` buffer lies
    outside the arena, where only `exec.copy` reaches it.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, Graph_MemoryKind:$kind, Graph_Count:$bytes,
                       OptionalAttr<StrAttr>:$input, OptionalAttr<StrAttr>:$stream,
                       OptionalAttr<StrAttr>:$site, UnitAttr:$output,
                       OptionalAttr<ElementsAttr>:$value, OptionalAttr<Graph_Count>:$offset,
                       DefaultValuedAttr<Graph_Count, "1">:$copies, UnitAttr:$second,
                       UnitAttr:$host, OptionalAttr<TypeAttr>:$type, UnitAttr:$batched,
                       OptionalAttr<Graph_ExtentAttr>:$extent, OptionalAttr<StrAttr>:$per);
  let builders = [OpBuilder<(ins "::llvm::StringRef":$name, "::lfc::graph::MemoryKind":$kind,
                                 "int64_t":$bytes), [{
    auto &properties = $_state.getOrAddProperties<Properties>();
    properties.sym_name = $_builder.getStringAttr(name);
    properties.kind = graph::MemoryKindAttr::get($_builder.getContext(), kind);
    properties.bytes = $_builder.getI64IntegerAttr(bytes);
  }]>];
  let assemblyFormat = [{
    $sym_name $kind $bytes (`input` $input^)? (`output` $output^)? (`at` $offset^)? attr-dict
  }];
  let extraClassDeclaration = [{
    /// From one copy to the next, and what all copies take.
    int64_t getStride();
    int64_t getTotalBytes() { return getCopies() > 1 ? getCopies() * getStride() : getBytes(); }
  }];
}

def Exec_BucketOp : Exec_Op<"bucket", [Symbol, UsesSymbols]> {
  let summary = "Where a group's masters and optimizer state are stored";
  let description = [{
    It has `length` elements, and each buffer holds a rank's shard over the mesh's `axes`. They are
    f32, but for a base that is `narrow`, in bf16, or that has NF4 `scales`. `summed`, `decayed`,
    `training` and `packed` are the group's; packed masters may be `narrow` too.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, Graph_Count:$length, Graph_Count:$shards,
                       StrArrayAttr:$axes, DenseI64ArrayAttr:$ranks, FlatSymbolRefAttr:$masters,
                       DictionaryAttr:$optimizer, OptionalAttr<StrArrayAttr>:$summed,
                       UnitAttr:$decayed, OptionalAttr<Graph_TrainingAttr>:$training,
                       UnitAttr:$narrow, OptionalAttr<FlatSymbolRefAttr>:$scales, UnitAttr:$packed);
  let assemblyFormat = "$sym_name attr-dict";
}

def Exec_ParameterOp : Exec_Op<"parameter", [UsesSymbols]> {
  let summary = "A checkpoint's named tensor, which begins at the segment's offset in a bucket";
  let arguments = (ins Graph_SegmentAttr:$segment, FlatSymbolRefAttr:$bucket);
  let assemblyFormat = "$segment `in` $bucket attr-dict";
}

def Exec_TransferOp : Exec_Op<"transfer", [Symbol]> {
  let summary = "A message from one pipeline rank to another, for each micro-batch";
  let description = [{
    It copies a state or buffer of the channel's first rank to one of its second.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, FlatSymbolRefAttr:$source,
                       FlatSymbolRefAttr:$target, Dist_ChannelAttr:$channel);
  let assemblyFormat = "$sym_name $source `->` $target `on` qualified($channel) attr-dict";
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    int64_t getSender() { return getChannel().getRanks()[0]; }
    int64_t getReceiver() { return getChannel().getRanks()[1]; }
    /// The memory at one of the two ranks' end.
    ::mlir::FlatSymbolRefAttr getEnd(int64_t rank) {
      return rank == getSender() ? getSourceAttr() : getTargetAttr();
    }
  }];
}

def Exec_EntryOp : Exec_Op<"entry", [NoTerminator, SingleBlock]> {
  let summary = "What one pipeline rank does for an entry point, in order";
  let description = [{
    ```mlir
    exec.entry "train" on 1 {
      exec.step start @activations[0]
      exec.step wait @activations[0]
      exec.step run @train.1.FIW[0]
    }
    ```
  }];
  let arguments = (ins StrAttr:$name, Graph_Count:$rank);
  let regions = (region SizedRegion<1>:$steps);
  let assemblyFormat = "$name `on` $rank attr-dict-with-keyword $steps";
}

def Exec_StepOp : Exec_Op<"step", [HasParent<"EntryOp">, UsesSymbols]> {
  let summary = "Runs a task, or starts or waits for this rank's end of a transfer";
  let description = [{ A task that is `paired` may run at the same time as the next step's. }];
  let arguments = (ins Exec_Action:$action, FlatSymbolRefAttr:$subject, Graph_Count:$micro_batch,
                       UnitAttr:$paired);
  let assemblyFormat = "$action $subject `` `[` $micro_batch `]` attr-dict";
}

def Exec_KernelOp : Exec_Op<"kernel", [Symbol, IsolatedFromAbove]> {
  let summary = "A fusion, with the layout of each tensor that it reads and writes";
  let description = [{
    `overwrites[i]` is the input that output i is stored over, or -1. Every view starts at a
    multiple of `alignment` elements from the base of the arena.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, TypeArrayAttr:$inputs, TypeArrayAttr:$outputs,
                       DenseI64ArrayAttr:$overwrites, Graph_Count:$alignment,
                       OptionalAttr<Graph_Count>:$limit);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = [{
    $sym_name $inputs `->` $outputs `overwrites` $overwrites `alignment` $alignment
    attr-dict-with-keyword $body
  }];
  let hasRegionVerifier = 1;
}

//===-- Memory --===//

def Exec_AddressOp : Exec_Op<"address", [Pure, UsesSymbols]> {
  let summary = "A buffer's bytes, for a task's own micro-batch or its `second`";
  let arguments = (ins FlatSymbolRefAttr:$buffer, UnitAttr:$second);
  let results = (outs Exec_Bytes:$result);
  let assemblyFormat = "$buffer attr-dict `:` type($result)";
}

def Exec_AllocOp : Exec_Op<"alloc"> {
  let summary = "Bytes that live from the first command that uses them to the last";
  let arguments = (ins Graph_MemoryKind:$kind, OptionalAttr<Graph_Count>:$offset, UnitAttr:$host);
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
    : Exec_Op<mnemonic, [AttrSizedOperandSegments, Graph_Defines<[Graph_Cost]>]> {
  let arguments = !con(own, (ins Optional<Exec_Bytes>:$workspace, UnitAttr:$generated));
  let assemblyFormat = format # "(`workspace` $workspace^)? attr-dict `:` type(operands)";
  let hasVerifier = 1;
}

def Exec_GemmOp : Exec_LibraryOp<"gemm",
    (ins Exec_View:$a, Exec_View:$b, Exec_View:$c, Optional<Exec_View>:$bias,
         UnitAttr:$transpose_a, UnitAttr:$transpose_b, UnitAttr:$accumulate,
         Optional<Exec_View>:$addend, OptionalAttr<F32Attr>:$scale,
         OptionalAttr<F32Attr>:$addend_scale, Variadic<Exec_View>:$scales,
         OptionalAttr<Graph_Scaling>:$scaling, UnitAttr:$symmetric),
    "$a `,` $b `->` $c (`bias` $bias^)? (`plus` $addend^)? (`scales` $scales^ `by` $scaling)?"> {
  let summary = "c = op(a) x op(b) [+ bias] [+ c] on matrices, or `graph.batch_matmul` on memory";
}

def Exec_AttentionOp : Exec_LibraryOp<"attention",
    (ins Exec_View:$query, Exec_View:$key, Exec_View:$value, Exec_View:$output, Exec_View:$lse,
         Optional<Exec_View>:$random, Optional<Exec_View>:$origin, Optional<Exec_View>:$spans,
         Graph_AttentionAttr:$settings),
    [{$query `,` $key `,` $value `->` $output `,` $lse
      (`random` $random^)? (`origin` $origin^)? (`spans` $spans^)? $settings}]> {
  let summary = "`graph.attention` on memory";
}

def Exec_AttentionGradOp : Exec_LibraryOp<"attention_grad",
    (ins Exec_View:$query, Exec_View:$key, Exec_View:$value, Exec_View:$output, Exec_View:$lse,
         Exec_View:$d_output, Exec_View:$d_query, Exec_View:$d_key, Exec_View:$d_value,
         Optional<Exec_View>:$random, Optional<Exec_View>:$origin, Optional<Exec_View>:$spans,
         Graph_AttentionAttr:$settings),
    [{$query `,` $key `,` $value `,` $output `,` $lse `,` $d_output
      `->` $d_query `,` $d_key `,` $d_value (`random` $random^)? (`origin` $origin^)?
      (`spans` $spans^)? $settings}]> {
  let summary = "`graph.attention_grad` on memory";
}

class Exec_ScanLikeOp<string mnemonic, dag own, string format>
    : Exec_Op<mnemonic, [AttrSizedOperandSegments, Graph_Defines<[Graph_Cost]>]> {
  let summary = "`graph." # mnemonic # "` on memory";
  let description = [{
    With `delta` it is a `graph.delta_rule`, or its gradient. The only scale is then beta.
  }];
  let arguments = !con((ins Exec_View:$query, Exec_View:$key, Exec_View:$value, Exec_View:$log_decay,
                            Variadic<Exec_View>:$scales, Optional<Exec_View>:$positions,
                            Optional<Exec_View>:$count),
                       own, (ins Optional<Exec_Bytes>:$workspace, Graph_Count:$chunk, UnitAttr:$delta));
  let syntax = [{$query `,` $key `,` $value `,` $log_decay (`scales` $scales^)?
                 (`positions` $positions^)? (`count` $count^)?}] # format #
               "(`workspace` $workspace^)?";
  let hasVerifier = 1;
}

def Exec_ScanOp : Exec_ScanLikeOp<"scan", (ins Exec_View:$output), "`->` $output">;
def Exec_ScanGradOp : Exec_ScanLikeOp<"scan_grad",
    (ins Exec_View:$d_output, Exec_View:$d_query, Exec_View:$d_key, Exec_View:$d_value,
         Exec_View:$d_log_decay, Variadic<Exec_View>:$d_scales),
    "`for` $d_output `->` $d_query `,` $d_key `,` $d_value `,` $d_log_decay (`and` $d_scales^)?">;

class Exec_ScatterLikeOp<string mnemonic, dag own> : Exec_Op<mnemonic> {
  let summary = "`graph." # mnemonic # "` on dense memory, in place";
  let arguments = !con((ins Exec_View:$rows, Exec_View:$ids, Exec_View:$table), own);
  let syntax = "$rows `,` $ids `->` $table";
  let hasVerifier = 1;
}

def Exec_ScatterAddOp : Exec_ScatterLikeOp<"scatter_add", (ins OptionalAttr<Graph_Count>:$skipped_id)>;
def Exec_ScatterOp : Exec_ScatterLikeOp<"scatter", (ins)>;

def Exec_DispatchOp : Exec_Op<"dispatch"> {
  let summary = "`graph.dispatch` on dense memory";
  let arguments = (ins Exec_View:$ids, Exec_View:$pairs, Exec_View:$tokens, Exec_View:$places,
                       Exec_View:$offsets);
  let syntax = "$ids `->` $pairs `,` $tokens `,` $places `,` $offsets";
  let hasVerifier = 1;
}

def Exec_GroupedGemmOp : Exec_Op<"grouped_gemm", [
    AttrSizedOperandSegments, Graph_Defines<[Graph_Cost]>]> {
  let summary = "`graph.grouped_matmul` on dense memory: a library's, or with `generated` ours";
  let arguments = (ins Exec_View:$a, Exec_View:$b, Exec_View:$offsets, Exec_View:$c,
                       UnitAttr:$transpose_b, UnitAttr:$sums_rows, UnitAttr:$accumulate,
                       OptionalAttr<Graph_Count>:$mean_rows, Variadic<Exec_View>:$scales,
                       Optional<Exec_Bytes>:$workspace, UnitAttr:$generated);
  let syntax = "$a `,` $b `,` $offsets `->` $c (`scales` $scales^)? (`workspace` $workspace^)?";
  let hasVerifier = 1;
}

def Exec_ReplaceableOp : Exec_Op<"replaceable", [NoTerminator, SingleBlock]> {
  let summary = "Commands that tensor-core kernels may do together, such as a matmul and its epilogue";
  let description = [{
    To other passes it is one command, whose operands are all alive at once. What passes only
    between its commands keeps its memory, since they run whenever the kernels do not. `kind` names
    the family of kernels, which alone reads `settings` and uses `workspace`.

    ```mlir
    exec.replaceable "matmul" attributes {exec.replacement = "candidate"} {
      exec.gemm %x, %w -> %c : memref<64x32xbf16>, memref<32x16xbf16>, memref<64x16xbf16>
      exec.launch @swiglu(%c) -> (%y) : (memref<64x16xbf16>) -> memref<64x8xbf16>
    }
    ```
  }];
  let arguments = (ins StrAttr:$kind, OptionalAttr<AnyAttr>:$settings,
                       Optional<Exec_Bytes>:$workspace);
  let regions = (region SizedRegion<1>:$commands);
  let assemblyFormat = [{
    $kind (`workspace` $workspace^ `:` type($workspace))? attr-dict-with-keyword $commands
  }];
  let hasRegionVerifier = 1;
}

def Exec_StartOp : Exec_Op<"start"> {
  let summary = "Starts a collective, which later commands run beside until its `exec.wait`";
  let description = [{
    The views are dense matrices, and each row is exchanged on its own; or with `routes`, as
    `dist.exchange` says; or with `ownership`, as `dist.handover` does. The result is a token.
  }];
  let arguments = (ins Dist_CollectiveKind:$kind, Exec_View:$source, Exec_View:$target,
                       Optional<Exec_View>:$routes, Dist_ChannelAttr:$channel,
                       OptionalAttr<DenseI64ArrayAttr>:$sources,
                       OptionalAttr<Dist_OwnershipAttr>:$ownership);
  let results = (outs NoneType:$token);
  let builders = [OpBuilder<(ins "::mlir::Type":$token, "::lfc::dist::CollectiveKind":$kind,
                                 "::mlir::Value":$source, "::mlir::Value":$target,
                                 "::mlir::Value":$routes, "::lfc::dist::ChannelAttr":$channel,
                                 "::mlir::DenseI64ArrayAttr":$sources), [{
    build($_builder, $_state, token, kind, source, target, routes, channel, sources, {});
  }]>];
  let syntax = "$kind `on` qualified($channel) $source `->` $target (`by` $routes^)?";
  let hasVerifier = 1;
}

def Exec_CopyOp : Exec_Op<"copy", [AllTypesMatch<["source", "target"]>]> {
  let summary = "Starts a copy to or from host memory, which runs beside commands until its wait";
  let arguments = (ins Exec_Bytes:$source, Exec_Bytes:$target);
  let results = (outs NoneType:$token);
  let assemblyFormat = "$source `->` $target attr-dict `:` type($source)";
  let hasVerifier = 1;
}

def Exec_WaitOp : Exec_Op<"wait"> {
  let summary = "Holds later commands back until a collective or a copy is done";
  let arguments = (ins NoneType:$token);
  let assemblyFormat = "$token attr-dict";
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    ::mlir::Operation *getAwaited() { return getToken().getDefiningOp(); }
    /// Null if it waits for a copy.
    StartOp getStart() { return getToken().getDefiningOp<StartOp>(); }
  }];
}

def Exec_RepeatOp : Exec_Op<"repeat", [NoTerminator, SingleBlock]> {
  let summary = "`dist.repeat` on memory: commands, before each run of which it sets `round`";
  let arguments = (ins Exec_View:$routes, Exec_View:$round);
  let regions = (region SizedRegion<1>:$commands);
  let assemblyFormat = "$routes `,` $round attr-dict `:` type(operands) $commands";
  let hasRegionVerifier = 1;
}
