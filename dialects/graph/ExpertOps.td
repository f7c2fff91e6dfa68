// A mixture of experts: one op through autodiff and partitioning, and the two that it then becomes.

include "dialects/graph/Rules.td"

defvar ExpertOperands = (ins Graph_Reals:$hidden, Graph_Integers:$ids, Graph_F32Tensor:$weights,
                             Graph_Reals:$gate_up, Graph_Reals:$down,
                             Variadic<Graph_Reals>:$extras, UnitAttr:$adapts_gate_up,
                             OptionalAttr<F32Attr>:$adapter_scale,
                             OptionalAttr<Graph_Count>:$capacity,
                             DefaultValuedAttr<Graph_Activation, "Activation::Silu">:$activation,
                             OptionalAttr<F32Attr>:$limit, OptionalAttr<F32Attr>:$up_offset);

defvar ExpertExtras = [{
  /// Null if there is none.
  ::mlir::Value getBias() { return getExtras().size() % 2 == 1 ? getExtras().front() : nullptr; }
  ::mlir::ValueRange getAdapters() { return getExtras().drop_front(getExtras().size() % 2); }
}];

def Graph_ExpertsOp : Graph_CompositeOp<"experts", [
    AllTypesMatch<["hidden", "result"]>, Graph_RecomputedWithLayer, Graph_Stateless,
    Graph_Defines<[Graph_Derivative, Graph_ShardingRule, Graph_Precision, Graph_Cost]>]> {
  let summary = "For each token, the weighted sum of the experts that were chosen for it";
  let description = [{
    `ids` and `weights` have k entries for each token of `hidden`. `gate_up` is [experts, 2, width,
    hidden] and `down` [experts, hidden, width]: an expert is down(activation(gate(x)) x up(x)).
    With 1 in the place of 2 it is down(activation(up(x))). With a `capacity`, no expert is chosen
    more often than that in a sequence, and an id may be the count of experts: such a choice adds
    nothing, and its weight's gradient is zero.

    With a `limit`, gate(x) is held below it, and up(x) within it on either side. An `up_offset` is then
    added to up(x).

    `extras` may begin with a bias of `gate_up`, [experts, width x 2], in which the gate's elements
    alternate with up's. The rest are adapters: pairs of A and B, shaped as their matrices but for the
    rank. Those of `gate_up` come first if it `adapts_gate_up`, and then any of `down`. A matrix W
    acts as W + `adapter_scale` x B x A.

    ```mlir
    %y = graph.experts %x, %ids, %weights, %gate_up, %down
        : (tensor<1x8x64xf32>, tensor<1x8x2xi32>, tensor<1x8x2xf32>,
           tensor<4x2x32x64xf32>, tensor<4x64x32xf32>) -> tensor<1x8x64xf32>
    ```
  }];
  let arguments = ExpertOperands;
  let extraClassDeclaration = ExpertExtras;
}

def Graph_ExpertsGradOp : Graph_CompositeOp<"experts_grad", [
    AllTypesMatch<["hidden", "d_result", "d_hidden"]>, AllTypesMatch<["weights", "d_weights"]>,
    AllShapesMatch<["gate_up", "d_gate_up"]>, AllShapesMatch<["down", "d_down"]>,
    Graph_Defines<[Graph_ShardingRule]>]> {
  let summary = "The gradients of the experts' input, routing weights, matrices, bias and adapters";
  let description = [{
    ```mlir
    %d:4 = graph.experts_grad %x, %ids, %weights, %gate_up, %down, %dy
        : (tensor<1x8x64xf32>, tensor<1x8x2xi32>, tensor<1x8x2xf32>,
           tensor<4x2x32x64xf32>, tensor<4x64x32xf32>, tensor<1x8x64xf32>)
        -> (tensor<1x8x64xf32>, tensor<1x8x2xf32>, tensor<4x2x32x64xf32>, tensor<4x64x32xf32>)
    ```
  }];
  let arguments = !con(ExpertOperands, (ins Graph_Reals:$d_result));
  let results = (outs Graph_Reals:$d_hidden, Graph_F32Tensor:$d_weights, Graph_F32Tensor:$d_gate_up,
                      Graph_F32Tensor:$d_down, Variadic<Graph_F32Tensor>:$d_extras);
  let extraClassDeclaration = ExpertExtras;
}

def Graph_DispatchOp : Graph_CompositeOp<"dispatch", [Graph_DenseCall, Graph_Saved]> {
  let summary = "Sorts the pairs of a token and one of its k experts by expert, stably";
  let description = [{
    `ids` is [tokens, k], and an id that is no expert's counts as the last. Each pair gets a row.
    For each row, `pairs` has its pair's number and `tokens` its token; for each pair, `places` has
    its row. `offsets` has each expert's first row, and then the count of rows.

    ```mlir
    %pairs, %tokens, %places, %offsets = graph.dispatch %ids
        : (tensor<8x2xi32>) -> (tensor<16xi32>, tensor<16xi32>, tensor<8x2xi32>, tensor<5xi32>)
    ```
  }];
  let arguments = (ins Graph_Integers:$ids);
  let results = (outs Graph_Integers:$pairs, Graph_Integers:$tokens, Graph_Integers:$places,
                      Graph_Integers:$offsets);
}

def Graph_GroupedMatmulOp : Graph_CompositeOp<"grouped_matmul", [
    AttrSizedOperandSegments, Graph_DenseCall, Graph_Defines<[Graph_Recompute, Graph_Cost]>]> {
  let summary = "A grouped GEMM: one matmul for each group of consecutive rows";
  let description = [{
    `rhs` has a matrix for each group, which multiplies that group's rows of `lhs`. With `sums_rows`
    it is the f32 result that has one: lhs^T x rhs over the group's rows. Either adds to `init`. With
    `mean_rows`, the groups may end before the rows do, and on average have that many. What the
    other rows hold, in the result too, is undefined. FP8 operands have `scales`: for the lines of
    `lhs`, and the squares of a transposed `rhs`. A `low_rank` matmul is an adapter's second, which
    is cheaper to repeat than to keep.

    ```mlir
    %y = graph.grouped_matmul %x, %down, %offsets {transpose_rhs}
        : (tensor<16x32xf32>, tensor<4x64x32xf32>, tensor<5xi32>) -> tensor<16x64xf32>
    ```
  }];
  let arguments = (ins Graph_Factors:$lhs, Graph_Factors:$rhs, Graph_Integers:$offsets,
                       Optional<Graph_Reals>:$init, UnitAttr:$transpose_rhs, UnitAttr:$sums_rows,
                       OptionalAttr<Graph_Count>:$mean_rows, Variadic<Graph_F32Tensor>:$scales,
                       UnitAttr:$low_rank);
  let syntax = "$lhs `,` $rhs `,` $offsets (`,` $init^)? (`scales` $scales^)?";
}
