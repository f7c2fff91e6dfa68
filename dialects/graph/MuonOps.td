// What Muon does to a matrix: a slice function, the step that it is given, and its matmuls.

include "dialects/graph/Rules.td"

def Graph_SliceFunctionOp : Graph_Op<"slice_function", [
    IsolatedFromAbove, HasParent<"::mlir::ModuleOp">]> {
  let summary = "Turns the update of each of the named `matrices` into its direction";
  let description = [{
    The body takes one matrix, as a checkpoint lays it out, and yields one of the same shape. It
    holds `graph.orthogonalize`, arithmetic, reductions and index maps. `owners` has the rank that
    runs it for each matrix, once that is decided.

    ```mlir
    graph.slice_function "halves" for ["up.weight"] {
    ^bb0(%m: tensor<96x64xf32>):
      %halves = graph.reshape %m : tensor<96x64xf32> -> tensor<2x48x64xf32>
      %each = graph.orthogonalize %halves : tensor<2x48x64xf32>
      %whole = graph.reshape %each : tensor<2x48x64xf32> -> tensor<96x64xf32>
      graph.yield %whole : tensor<96x64xf32>
    }
    ```
  }];
  let arguments = (ins StrAttr:$title, StrArrayAttr:$matrices,
                       OptionalAttr<DenseI64ArrayAttr>:$owners);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = "$title `for` $matrices attr-dict-with-keyword $body";
  let hasRegionVerifier = 1;
}

def Graph_OrthogonalizeOp : Graph_Op<"orthogonalize", [Pure, AllTypesMatch<["input", "result"]>]> {
  let summary = "Muon's direction for each matrix in the last two dimensions";
  let description = [{
    Its singular values are brought near 1, and it is then scaled by its shape, which is [out, in],
    or with `input_major` [in, out].

    ```mlir
    %direction = graph.orthogonalize %momentum : tensor<2x48x64xf32>
    ```
  }];
  let arguments = (ins Graph_F32Tensor:$input, UnitAttr:$input_major);
  let results = (outs Graph_F32Tensor:$result);
  let assemblyFormat = "$input attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Graph_BatchMatmulOp : Graph_Op<"batch_matmul", [
    Pure, Graph_LibraryCall, Graph_StaysF32, Graph_Recomputed, Graph_Stateless,
    Graph_Defines<[Graph_Derivative, Graph_ShardingRule, Graph_Cost]>]> {
  let summary = "scale x op(lhs) x op(rhs) + addend_scale x addend, for each of a batch";
  let description = [{
    All are [batch, rows, columns]. It is summed in f32, and rounded once.

    `symmetric` promises that the result is so but for rounding, as x x^T is. A device may then
    compute the lower triangle, and mirror it.

    ```mlir
    %gram = graph.batch_matmul %x, %y {transpose_rhs}
        : (tensor<4x8x16xf32>, tensor<4x8x16xf32>) -> tensor<4x8x8xf32>
    ```
  }];
  let arguments = (ins Graph_Reals:$lhs, Graph_Reals:$rhs, Optional<Graph_Reals>:$addend,
                       UnitAttr:$transpose_lhs, UnitAttr:$transpose_rhs,
                       OptionalAttr<F32Attr>:$scale, OptionalAttr<F32Attr>:$addend_scale,
                       UnitAttr:$symmetric);
  let results = (outs Graph_Reals:$result);
  let syntax = "$lhs `,` $rhs (`plus` $addend^)?";
  let hasVerifier = 1;
}
