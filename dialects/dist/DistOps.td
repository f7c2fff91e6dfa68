include "dialects/dist/DistBase.td"
include "dialects/graph/Rules.td"

class Dist_Op<string mnemonic, list<Trait> traits = []> : Lfc_Op<Dist_Dialect, mnemonic, traits>;

def Dist_MeshOp : Dist_Op<"mesh", [HasParent<"::mlir::ModuleOp">]> {
  let summary = "The ranks as a grid, and which of its axes cut the dimensions that models name";
  let description = [{
    The first axis is the pipeline's. A module without a mesh is for one rank.

    - `layout` maps a dimension's name to axes.
    - Attention's heads are cut by `attention_heads`, and its sequence by `ring` alone. Those
      axes deal in zigzag, and `ring_window` neighbours on them form an inner ring.
    - With `scatters`, a matmul's unfinished sum is finished in parts along the sequence.

    ```mlir
    dist.mesh ["pp", "dp", "tp"] [1, 4, 2] {attention_heads = ["tp"], scatters,
        layout = {batch = ["dp"], sequence = ["tp"], heads = ["tp"], kv_heads = ["tp"]}}
    ```
  }];
  let arguments = (ins StrArrayAttr:$axes, DenseI64ArrayAttr:$sizes,
                       OptionalAttr<DictionaryAttr>:$layout,
                       OptionalAttr<StrArrayAttr>:$attention_heads,
                       OptionalAttr<StrArrayAttr>:$ring,
                       DefaultValuedAttr<Graph_Count, "0">:$ring_window, UnitAttr:$scatters);
  let assemblyFormat = "$axes $sizes attr-dict";
  let hasVerifier = 1;
}

//===-- Global graphs alone --===//

class Dist_IdentityOp<string mnemonic, dag own, string format>
    : Dist_Op<mnemonic, [Pure, SameOperandsAndResultType]> {
  let arguments = !con((ins Graph_Tensor:$input), own);
  let results = (outs Graph_Tensor:$result);
  let assemblyFormat = "$input " # format # " attr-dict `:` type($result)";
}

def Dist_ReshardOp : Dist_IdentityOp<"reshard", (ins), ""> {
  let summary = "The same value under another sharding, by any means";
}

def Dist_KeepOp : Dist_IdentityOp<"keep", (ins Graph_Count:$dimension, StrArrayAttr:$axes),
                                  "`along` $dimension `over` $axes"> {
  let summary = "Of a tensor that ranks have copies of, each keeps its own part";
}

def Dist_UnreduceOp : Dist_IdentityOp<"unreduce", (ins StrArrayAttr:$axes), "`over` $axes"> {
  let summary = "Turns copies into an unfinished sum: the first rank keeps its copy, the rest zeros";
}

//===-- Both --===//

def Dist_CollectiveOp : Dist_Op<"collective", [
    Pure, SameOperandsAndResultElementType, Graph_DenseMemory,
    DeclareOpInterfaceMethods<Graph_LibraryCall, ["getOverwritten"]>, Graph_Collective,
    Graph_Defines<[Graph_Recompute]>]> {
  let summary = "An exchange among the members of a channel";
  let description = [{
    `all_gather` joins the members' tensors along dimension `joined`. `reduce_scatter` sums them
    and deals the sum out along `dealt`, and `all_to_all` deals and joins. `all_reduce` sums in
    place. With `permute`, member i gets the tensor of member `sources[i]`.
  }];
  let arguments = (ins Dist_CollectiveKind:$kind, Graph_Tensor:$input, Dist_ChannelAttr:$channel,
                       DefaultValuedAttr<Graph_Count, "0">:$joined,
                       DefaultValuedAttr<Graph_Count, "0">:$dealt,
                       OptionalAttr<DenseI64ArrayAttr>:$sources);
  let results = (outs Graph_Tensor:$result);
  let assemblyFormat = [{
    $kind `on` qualified($channel) $input attr-dict `:` type($input) `->` type($result)
  }];
  let hasVerifier = 1;
}

//===-- Local graphs alone --===//

def Dist_ExchangeOp : Dist_Op<"exchange", [
    Pure, AllElementTypesMatch<["input", "result"]>, Graph_DenseCall, Graph_RecomputedWithLayer]> {
  let summary = "One round of sending tokens' rows to the ranks of their experts, or back";
  let description = [{
    `routes` has every member's offsets, as `graph.dispatch` gives them. A member's *queue* is all
    rows for its own experts, by expert and then by member, and a round has as many of them as fit.
    `to_experts` turns a member's sorted rows into its round's part of the queue, and `from_experts`
    does the reverse. The result's other rows are `init`'s, whose place it takes, or undefined.
    The round is the first, or that of the `dist.repeat` around it.
  }];
  let arguments = (ins Dist_CollectiveKind:$kind, Graph_Reals:$input, Graph_Integers:$routes,
                       Optional<Graph_Reals>:$init, Dist_ChannelAttr:$channel);
  let results = (outs Graph_Reals:$result);
  let syntax = "$kind `on` qualified($channel) $input `by` $routes (`init` $init^)?";
  let hasVerifier = 1;
}

def Dist_HandoverOp : Dist_Op<"handover", [
    Pure, AllTypesMatch<["init", "result"]>, AllElementTypesMatch<["input", "result"]>,
    Graph_DenseCall]> {
  let summary = "Brings runs of sharded buckets to their owners, or back";
  let description = [{
    `to_owners` turns a member's flat shards into the runs that it owns, and `from_owners` does the
    reverse. The result's other elements are `init`'s, whose place it takes.
  }];
  let arguments = (ins Dist_CollectiveKind:$kind, Graph_Reals:$input, Graph_Reals:$init,
                       Dist_ChannelAttr:$channel, Dist_OwnershipAttr:$ownership);
  let results = (outs Graph_Reals:$result);
  let assemblyFormat = [{
    $kind `on` qualified($channel) `by` qualified($ownership) $input `init` $init attr-dict
    `:` type($input) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Dist_RepeatOp : Dist_Op<"repeat", [
    Pure, IsolatedFromAbove, AttrSizedOperandSegments, Graph_DenseMemory,
    DeclareOpInterfaceMethods<Graph_LibraryCall, ["getOverwritten"]>, Graph_Recomputed]> {
  let summary = "Runs its body for each round of exchanges after the first that `routes` needs";
  let description = [{
    The body takes the operands and then the round's number. What it yields takes the place of
    `carried` for the next round, so each must be built on its own argument, in place.
  }];
  let arguments = (ins Graph_Integers:$routes, Variadic<Graph_Tensor>:$inputs,
                       Variadic<Graph_Reals>:$carried);
  let results = (outs Variadic<Graph_Reals>:$totals);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = [{
    $routes `(` $inputs `)` `carrying` `(` $carried `)` attr-dict
    `:` functional-type(operands, results) $body
  }];
  let hasRegionVerifier = 1;
}
