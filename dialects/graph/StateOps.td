// What outlives a task, and the ops that reach it.

include "dialects/graph/Rules.td"

def Graph_Source : TraitList<[Graph_NoGradient, Graph_StaysF32, Graph_Saved, Graph_NoFlops,
                              Graph_Stateless, Graph_Defines<[Graph_ShardingRule]>]>;

def Graph_ParameterOp : Graph_Op<"parameter", [Symbol, UsesSymbols]> {
  let summary = "A trained tensor in its compute form";
  let description = [{
    `segments` join this form to the checkpoint's named tensors; what they leave uncovered is
    padding, and stays zero. `axes` names each dimension. Once parameters are grouped, the stored
    form begins `offset` elements into the group. Its gradient is a sum over the ranks that differ
    on the mesh axes `summed`.

    With a `balancing_rate` it is a router's correction bias. What is accumulated for it is then no
    gradient but each expert's count of tokens, and a step moves it by that rate towards even counts.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, TypeAttrOf<Graph_F32Tensor>:$type,
                       StrArrayAttr:$axes,
                       TypedArrayAttrBase<Graph_SegmentAttr, "segments">:$segments,
                       OptionalAttr<FlatSymbolRefAttr>:$group,
                       DefaultValuedAttr<Graph_Count, "0">:$offset,
                       OptionalAttr<StrArrayAttr>:$summed, OptionalAttr<F32Attr>:$balancing_rate,
                       OptionalAttr<Graph_TrainingAttr>:$training);
  let assemblyFormat = "$sym_name `:` $type $axes $segments (`in` $group^ `[` $offset `]`)? attr-dict";
  let hasVerifier = 1;
}

def Graph_GroupOp : Graph_Op<"group", [Symbol, UsesSymbols]> {
  let summary = "Parameters that are reduced and updated together, and the states that store them";
  let description = [{
    The parameters lie flat in `length` elements, on each of the pipeline `ranks`. Their gradients
    are summed over those ranks and the mesh axes `summed`. From `zero` stage 1 on, the group is cut
    into `shards` over those axes. `replicas` ranks store each element.

    | State | Holds |
    |---|---|
    | `masters`, `gradients` | the rank's shard, in f32; a frozen group has no gradients |
    | `optimizer` | the same, by the names that a checkpoint uses |
    | `gathered` | all of the masters, where they are sharded and read in f32, below stage 3 |
    | `compute` | a bf16 copy: of all the masters, or at stage 3 of the shard |

    A base has no copies. Its `masters` are of the type that is read, or are 4-bit codes, eight to an
    i32, with one of the `scales` for each run of so many elements as makes them come out even.

    All of a `packed` group's `optimizer` names are fields of one i32 state. If it is read in bf16
    alone, its `masters` and `gradients` are bf16, and that state holds the masters' corrections.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, UnitAttr:$decayed, Graph_Count:$length,
                       DenseI64ArrayAttr:$ranks, StrArrayAttr:$summed, Graph_Count:$zero,
                       Graph_Count:$shards, Graph_Count:$replicas, FlatSymbolRefAttr:$masters,
                       OptionalAttr<FlatSymbolRefAttr>:$gradients,
                       OptionalAttr<FlatSymbolRefAttr>:$gathered,
                       OptionalAttr<FlatSymbolRefAttr>:$compute,
                       OptionalAttr<DictionaryAttr>:$optimizer,
                       OptionalAttr<F32Attr>:$balancing_rate,
                       OptionalAttr<Graph_TrainingAttr>:$training,
                       OptionalAttr<FlatSymbolRefAttr>:$scales, UnitAttr:$packed);
  let assemblyFormat = "$sym_name attr-dict";
  let extraClassDeclaration = [{
    int64_t getShardLength() { return getLength() / getShards(); }
  }];
}

def Graph_StateOp : Graph_Op<"state", [Symbol]> {
  let summary = "A flat tensor that keeps its contents between tasks, and starts out zero";
  let description = [{
    With several `copies`, a task on micro-batch m sees copy m % copies. The host reads an `output`
    by the state's name. One that is a metric is divided by the input that `per` names.

    A `cache` does not outlast the entries `train` and `evaluate`, whose temporaries take its place.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, TypeAttrOf<Graph_Tensor>:$type,
                       Graph_MemoryKind:$kind, UnitAttr:$output, OptionalAttr<StrAttr>:$per,
                       DefaultValuedAttr<Graph_Count, "1">:$copies);
  let assemblyFormat = "$sym_name $kind (`output` $output^)? (`per` $per^)? `:` $type attr-dict";
}

def Graph_WeightOp : Graph_Op<"weight", [
    Pure, UsesSymbols, Graph_Saved, Graph_StaysF32, Graph_CommutesWithRounding]> {
  let summary = "A parameter's value, perhaps rounded to bf16";
  let arguments = (ins FlatSymbolRefAttr:$parameter);
  let results = (outs Graph_Reals:$result);
  let assemblyFormat = "$parameter attr-dict `:` type($result)";
}

def Graph_AccumulateOp : Graph_Op<"accumulate", [UsesSymbols]> {
  let summary = "Adds to a parameter's gradient for this step";
  let arguments = (ins FlatSymbolRefAttr:$parameter, Graph_F32Tensor:$value);
  let assemblyFormat = "$parameter `,` $value attr-dict `:` type($value)";
}

def Graph_ReportOp : Graph_Op<"report"> {
  let summary = "Adds to an output for this step";
  let description = [{ A metric's sum is divided by the input that `per` names. }];
  let arguments = (ins StrAttr:$output, Graph_F32Tensor:$value, OptionalAttr<StrAttr>:$per);
  let assemblyFormat = "$output (`per` $per^)? `,` $value attr-dict `:` type($value)";
}

def Graph_MinimizeOp : Graph_Op<"minimize", [Graph_Defines<[Graph_Derivative]>]> {
  let summary = "Marks a scalar as this micro-batch's share of the objective";
  let arguments = (ins 0DTensorOf<[F32]>:$value);
  let assemblyFormat = "$value attr-dict `:` type($value)";
}

def Graph_ReadOp : Graph_Op<"read", [Pure, UsesSymbols, Graph_StaysF32, Graph_Saved]> {
  let summary = "A run of a state's elements, as they were when the task began";
  let arguments = (ins FlatSymbolRefAttr:$state, Graph_Count:$offset);
  let results = (outs Graph_Tensor:$result);
  let assemblyFormat = "$state `[` $offset `]` attr-dict `:` type($result)";
}

def Graph_WriteOp : Graph_Op<"write", [UsesSymbols]> {
  let summary = "Sets a run of a state's elements for the tasks that follow";
  let description = [{
    No read in the same task sees the write, so a task is a pure function of the states and its
    ops may be reordered freely. A task writes an element at most once.
  }];
  let arguments = (ins FlatSymbolRefAttr:$state, Graph_Count:$offset, Graph_Tensor:$value);
  let assemblyFormat = "$state `[` $offset `]` `,` $value attr-dict `:` type($value)";
}

def Graph_InputOp : Graph_Op<"input", [Pure, Graph_Source]> {
  let summary = "A value that the host supplies, by its name";
  let description = [{
    `Input` in Artifact.fbs lists the names. A `random` input is the state, 8 x i32, of one `site`
    of a named `stream`. The input `extent` is the present size of its extent; any other that has
    one follows it.
  }];
  let arguments = (ins StrAttr:$name, OptionalAttr<StrAttr>:$stream, OptionalAttr<StrAttr>:$site,
                       OptionalAttr<StrArrayAttr>:$axes, OptionalAttr<Graph_ExtentAttr>:$extent);
  let results = (outs Graph_Tensor:$result);
  let assemblyFormat = "$name ($stream^ `at` $site)? attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Graph_TableOp : Graph_Op<"table", [Pure, AllTypesMatch<["value", "result"]>, Graph_Source]> {
  let summary = "A constant that lies in memory";
  let arguments = (ins ElementsAttr:$value);
  let results = (outs StaticShapeTensorOf<[F32, I32]>:$result);
  let assemblyFormat = "attr-dict $value";
}
