// The ops that fusions are made of, beside `arith` and `math`, and the fusion itself.

include "dialects/graph/Rules.td"

class Graph_UnaryOp<string mnemonic, list<Trait> traits = []>
    : Graph_Op<mnemonic, !listconcat([Pure, SameOperandsAndResultType], traits)> {
  let results = (outs Graph_Tensor:$result);
  let assemblyFormat = "$input attr-dict `:` type($result)";
}

def Graph_LogisticOp : Graph_UnaryOp<"logistic", [
    Graph_ElementwiseRules, Graph_Defines<[Graph_Derivative]>]> {
  let summary = "1 / (1 + exp(-x))";
  let description = [{ One op, because the derivative of its parts overflows. }];
  let arguments = (ins Graph_F32Tensor:$input);
}

def Graph_CopyOp : Graph_UnaryOp<"copy", [
    Elementwise, Graph_StaysF32, Graph_Cheap,
    Graph_Defines<[Graph_Derivative, Graph_ShardingRule]>]> {
  let summary = "The same value, in memory of its own";
  let description = [{
    A fused kernel may compute a value again for each use, and round it another way each time. Users
    of a copy with a `fence` are in other kernels, so they all read the same bits.
  }];
  let arguments = (ins Graph_Tensor:$input, UnitAttr:$fence);
}

def Graph_DetachOp : Graph_UnaryOp<"detach", [Graph_ElementwiseRules, Graph_NoGradient]> {
  let summary = "The same value, through which no gradient flows";
  let arguments = (ins Graph_F32Tensor:$input);
}

def Graph_ReferenceOp : Graph_UnaryOp<"reference", [Graph_ElementwiseRules, Graph_NoGradient]> {
  let summary = "The value that its operand would have under the weights from before step 1";
  let arguments = (ins Graph_F32Tensor:$input);
}

def Graph_BoundaryOp : Graph_UnaryOp<"boundary", [
    Graph_RecomputedWithLayer, Graph_NoFlops, Graph_Stateless,
    Graph_Defines<[Graph_Derivative, Graph_ShardingRule, Graph_Precision]>]> {
  let summary = "The residual stream, where it passes from one block to the next";
  let description = [{
    The identity. It names the value's axes, and is where the stream is rounded to the storage
    precision, unless it is `exact`, and kept for the backward pass.
  }];
  let arguments = (ins Graph_Reals:$input, StrArrayAttr:$axes, UnitAttr:$exact);
  let assemblyFormat = "$input $axes attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Graph_IotaOp : Graph_Op<"iota", [
    Pure, Graph_NoGradient, Graph_StaysF32, Graph_Cheap, Graph_DefinesLocalForm]> {
  let summary = "Each element's index along one dimension";
  let arguments = (ins Graph_Count:$dimension);
  let results = (outs Graph_Integers:$result);
  let assemblyFormat = "$dimension attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Graph_RandomOp : Graph_Op<"random", [
    Pure, Graph_NoGradient, Graph_StaysF32, Graph_Cheap, Graph_DefinesLocalForm]> {
  let summary = "Uniform numbers in [0, 1) that depend on a site's state and the element's index";
  let description = [{
    The first dimension counts sequences from the state's first, so a mask is the same however the
    global batch is cut. Different values of `draw` give independent numbers.
  }];
  let arguments = (ins Graph_Integers:$state, DefaultValuedAttr<Graph_Count, "0">:$draw);
  let results = (outs Graph_F32Tensor:$result);
  let assemblyFormat = "$state attr-dict `:` type($state) `->` type($result)";
  let hasVerifier = 1;
}

def Graph_RandomAtOp : Graph_Op<"random_at", [
    Pure, AllShapesMatch<["tokens", "places", "result"]>, Graph_NoGradient, Graph_StaysF32,
    Graph_Cheap, Graph_Defines<[Graph_ShardingRule]>]> {
  let summary = "The numbers that `graph.random` gives to elements of the global batch";
  let description = [{
    For tokens that are not where the global batch has them. A token has `stride` elements, so an
    element's index is `tokens` x stride + `places`. With a stride above 1, `tokens` is the same all
    along the last dimension, and `places` counts up along it.
  }];
  let arguments = (ins Graph_Integers:$state, Graph_Integers:$tokens, Graph_Integers:$places,
                       Graph_Count:$stride, DefaultValuedAttr<Graph_Count, "0">:$draw);
  let results = (outs Graph_F32Tensor:$result);
  let syntax = "$state `[` $tokens `x` $stride `+` $places `]`";
}

class Graph_ShapeOp<string mnemonic, list<Trait> traits = []>
    : Graph_Op<mnemonic, !listconcat([Pure, SameOperandsAndResultElementType], traits)> {
  let results = (outs Graph_Tensor:$result);
  let syntax = "$input";
  let types = "type($input) `->` type($result)";
  let hasVerifier = 1;
}

def Graph_BroadcastOp : Graph_ShapeOp<"broadcast", [
    Graph_StaysF32, Graph_Cheap, Graph_Defines<[Graph_Derivative, Graph_ShardingRule]>]> {
  let summary = "Reorders a tensor's dimensions, and repeats it along new ones";
  let description = [{
    Dimension i of the input becomes `dimensions[i]`. Only the last one may become the last.
  }];
  let arguments = (ins Graph_Tensor:$input, DenseI64ArrayAttr:$dimensions);
  let syntax = "$input $dimensions";
}

def Graph_ReshapeOp : Graph_ShapeOp<"reshape", [
    Graph_Cheap, Graph_Defines<[Graph_Derivative, Graph_ShardingRule]>,
    Graph_Defines<[Graph_Precision]>, Graph_CommutesWithRounding]> {
  let summary = "The same elements in row-major order, under another shape";
  let arguments = (ins Graph_Tensor:$input);
}

def Graph_SplitOp : Graph_ShapeOp<"split", [
    Graph_Cheap, Graph_Defines<[Graph_Derivative, Graph_ShardingRule, Graph_Precision]>]> {
  let summary = "Cuts a tensor into consecutive parts along one dimension";
  let arguments = (ins Graph_Tensor:$input, Graph_Count:$dimension);
  let results = (outs Variadic<Graph_Tensor>:$parts);
  let assemblyFormat = "$input `along` $dimension attr-dict `:` type($input) `->` type($parts)";
  let extraClassDeclaration = [{
    /// Where a part begins along the dimension.
    int64_t getStart(unsigned part);
  }];
}

def Graph_ConcatOp : Graph_ShapeOp<"concat", [
    Graph_Cheap, Graph_Defines<[Graph_Derivative, Graph_ShardingRule]>,
    Graph_StaysF32, Graph_CommutesWithRounding]> {
  let summary = "Joins tensors along one dimension";
  let description = [{ It costs nothing: each part is computed straight into its place. }];
  let arguments = (ins Variadic<Graph_Tensor>:$parts, Graph_Count:$dimension);
  let assemblyFormat = "$parts `along` $dimension attr-dict `:` type($parts) `->` type($result)";
}

def Graph_SliceOp : Graph_Op<"slice", [
    Pure, AllElementTypesMatch<["input", "result"]>, Graph_Recomputed,
    Graph_Defines<[Graph_Derivative]>]> {
  let summary = "A rank's own part of a tensor";
  let description = [{
    Each of the `shares` is taken from what the ones before it left. A slice of an iota or of random
    numbers costs only its own elements, and gives them their global indices.
  }];
  let arguments = (ins Graph_Tensor:$input, Graph_Integers:$coordinates,
                       TypedArrayAttrBase<Graph_ShareAttr, "shares">:$shares);
  let results = (outs Graph_Tensor:$result);
  let syntax = "$input `at` $coordinates $shares";
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// The result's rows consist of runs of this many elements that are neighbours in the input.
    int64_t getRunLength();
  }];
}

def Graph_ReduceOp : Graph_ShapeOp<"reduce", [
    Graph_StaysF32, Graph_Saved, Graph_NoFlops, Graph_Stateless,
    Graph_Defines<[Graph_Derivative, Graph_ShardingRule]>]> {
  let summary = "Removes dimensions, which increase, by summing or maximising over them";
  let arguments = (ins Graph_ReduceKind:$kind, Graph_F32Tensor:$input,
                       DenseI64ArrayAttr:$dimensions);
  let results = (outs Graph_F32Tensor:$result);
  let syntax = "$kind $input $dimensions";
  let extraClassDeclaration = [{
    /// Whether it removes the last dimension and no other.
    bool isRowReduction();
  }];
}

def Graph_StripSumOp : Graph_ShapeOp<"strip_sum", [Graph_Defines<[Graph_Derivative]>]> {
  let summary = "Sums the columns of each strip of rows";
  let description = [{
    The input's leading dimensions are its rows. The result is [strips, columns], and each strip
    but the last has ceil(rows / strips) rows. A worker that owns a strip needs no atomics, and can
    reduce along the rows in the same read.
  }];
  let arguments = (ins Graph_F32Tensor:$input);
  let results = (outs Graph_F32Tensor:$result);
}

def Graph_QuantizeOp : Graph_Op<"quantize", [Pure]> {
  let summary = "A matrix, or its transpose, as FP8 values and the scales that they stand under";
  let description = [{
    The input's leading dimensions are its rows. Along the rows of `values`, each 128 elements share
    a scale (`lines`), or each 128 x 128 (`squares`). It is the least power of two that brings their
    largest magnitude down to 448. With `tensor` scaling the input has been scaled already.

    `scales` are laid out as `Scales` in Artifact.fbs says, for a matmul or a `grouped` one. The
    squares of the latter are those of a stack of matrices, along the first dimension.
  }];
  let arguments = (ins Graph_Reals:$input, Graph_Scaling:$scaling, UnitAttr:$transposed,
                       UnitAttr:$grouped);
  let results = (outs StaticShapeTensorOf<[F8E4M3FN]>:$values, Optional<Graph_F32Tensor>:$scales);
  let builders = [OpBuilder<(ins "::mlir::Value":$input, "::lfc::graph::Scaling":$scaling,
                                 "bool":$transposed, "bool":$grouped)>];
  let syntax = "$input `by` $scaling";
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// How many the input's rows make up.
    int64_t getMatrices();
  }];
}

def Graph_FusionOp : Graph_Op<"fusion", [Pure, IsolatedFromAbove]> {
  let summary = "Primitives that run as one kernel";
  let description = [{
    Only the operands and results lie in memory. `Fusion.h` says what a body may hold.
    With a `limit`, the domain is so many equal runs, and the last input says how many of them need
    be computed. Strip sums take the others for zeros.
  }];
  let arguments = (ins Variadic<Graph_Tensor>:$inputs, OptionalAttr<Graph_Count>:$limit);
  let results = (outs Variadic<Graph_Tensor>:$outputs);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = "`(` $inputs `)` attr-dict `:` functional-type($inputs, $outputs) $body";
  let hasRegionVerifier = 1;
}

def Graph_YieldOp : Graph_Op<"yield", [Pure, Terminator]> {
  let summary = "The results of a body";
  let arguments = (ins Variadic<Graph_Tensor>:$values);
  let assemblyFormat = "$values attr-dict `:` type($values)";
}
