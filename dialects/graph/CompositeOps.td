// Ops that stay whole through autodiff, because their derivative and their kernel are special.

include "dialects/graph/Rules.td"

def Graph_MatmulOp : Graph_CompositeOp<"matmul", [
    AttrSizedOperandSegments, Graph_LibraryCall, Graph_Stateless,
    Graph_Defines<[Graph_Derivative, Graph_ShardingRule, Graph_Precision, Graph_Recompute, Graph_Cost]>]> {
  let summary = "op(lhs) x op(rhs) + bias + init, accumulated in f32";
  let description = [{
    Each tensor is read as a matrix whose rows are its leading dimensions. The operands share a
    type, and the result has that type or f32. The result takes `init`'s place in memory. An `exact`
    matmul stays f32 in any precision.

    FP8 operands come from `graph.quantize`, with one of the `scales` each. `scaling` is that of
    `rhs`, which must be transposed. The result is then bf16 or f32.

    ```mlir
    %y = graph.matmul %x, %w bias %b {transpose_rhs}
        : (tensor<2x16x64xf32>, tensor<96x64xf32>, tensor<96xf32>) -> tensor<2x16x96xf32>
    ```
  }];
  let arguments = (ins Graph_Factors:$lhs, Graph_Factors:$rhs, Optional<Graph_Reals>:$bias,
                       Optional<Graph_Reals>:$init, UnitAttr:$transpose_lhs,
                       UnitAttr:$transpose_rhs, UnitAttr:$exact, Variadic<Graph_F32Tensor>:$scales,
                       DefaultValuedAttr<Graph_Scaling, "Scaling::Tensor">:$scaling);
  let syntax = "$lhs `,` $rhs (`bias` $bias^)? (`init` $init^)? (`scales` $scales^ `by` $scaling)?";
}

def Graph_BlockMatmulOp : Graph_CompositeOp<"block_matmul", [
    AllElementTypesMatch<["input", "weight", "result"]>, Graph_RunsInBf16, Graph_RecomputedWithLayer,
    Graph_Stateless, Graph_Defines<[Graph_Derivative, Graph_ShardingRule, Graph_Cost, Graph_Expansion]>]> {
  let summary = "A linear layer whose matrix is block-diagonal";
  let description = [{
    `input` is [batch, sequence, blocks x k], `weight` [blocks x n, k], and the result
    [batch, sequence, blocks x n]. Ranks may share the blocks, and each block becomes one matmul.

    ```mlir
    %y = graph.block_matmul %x, %w : (tensor<1x8x64xf32>, tensor<48x16xf32>) -> tensor<1x8x48xf32>
    ```
  }];
  let arguments = (ins Graph_Reals:$input, Graph_Reals:$weight);
  let syntax = "$input `,` $weight";
}

def Graph_BlockMatmulGradOp : Graph_CompositeOp<"block_matmul_grad", [
    AllTypesMatch<["input", "d_input"]>, AllShapesMatch<["weight", "d_weight"]>,
    Graph_Defines<[Graph_ShardingRule, Graph_Cost, Graph_Expansion]>]> {
  let summary = "The gradients of a block-diagonal layer's input and weight";
  let description = [{
    ```mlir
    %dx, %dw = graph.block_matmul_grad %x, %w, %dy
        : (tensor<1x8x64xf32>, tensor<48x16xf32>, tensor<1x8x48xf32>)
        -> (tensor<1x8x64xf32>, tensor<48x16xf32>)
    ```
  }];
  let arguments = (ins Graph_Reals:$input, Graph_Reals:$weight, Graph_Reals:$d_result);
  let results = (outs Graph_Reals:$d_input, Graph_F32Tensor:$d_weight);
  let syntax = "$input `,` $weight `,` $d_result";
}

def Graph_AttentionOp : Graph_CompositeOp<"attention", [
    AttrSizedOperandSegments, Graph_LibraryCall, Graph_RecomputedWithLayer, Graph_DefinesLocalForm,
    Graph_Defines<[Graph_Derivative, Graph_Precision, Graph_Cost, Graph_Decode]>]>,
    Graph_BlockOf<"Query"> {
  let summary = "Scaled dot-product attention, with the log-sum-exp of each query's scores";
  let description = [{
    `query` and `output` are [batch, sequence, heads, size]. With GQA, `key` and `value` have fewer
    heads, each shared by consecutive query heads. `lse` is [batch, heads, sequence].

    For a block of a larger attention, `origin` has the indices there of its first sequence, head,
    query and key, which the mask and dropout go by. A query that sees no key has an lse of
    -infinity. With a KV cache there are more keys than queries, and each sequence has an origin of
    its own.

    In packed sequences a token sees only its own sample. `spans` is [batch, whole length, 2], and
    has where each token's sample begins and ends. An image's patches are such a sample. With 5 in
    the place of 2 it has the further words that `Attention` in Artifact.fbs defines.

    `sinks` is [heads]. A head's sink is one more score in each of its softmaxes, with no value, and
    counts in `lse`. `attention_grad` needs none, as `output` and `lse` tell it enough.

    ```mlir
    %out, %lse = graph.attention %q, %k, %v <scale = 0.125 : f32, window = 32>
        : (tensor<2x128x8x64xbf16>, tensor<2x128x2x64xbf16>, tensor<2x128x2x64xbf16>)
        -> (tensor<2x128x8x64xbf16>, tensor<2x8x128xf32>)
    ```
  }];
  let arguments = (ins Graph_Reals:$query, Graph_Reals:$key, Graph_Reals:$value,
                       Optional<Graph_Integers>:$random, Optional<Graph_Integers>:$origin,
                       Optional<Graph_Integers>:$spans, Optional<Graph_F32Tensor>:$sinks,
                       Graph_AttentionAttr:$settings);
  let results = (outs Graph_Reals:$output, Graph_F32Tensor:$lse);
  let assemblyFormat = [{
    $query `,` $key `,` $value (`random` $random^)? (`origin` $origin^)? (`spans` $spans^)?
    (`sinks` $sinks^)? $settings attr-dict `:` functional-type(operands, results)
  }];
}

def Graph_AttentionGradOp : Graph_CompositeOp<"attention_grad", [
    AttrSizedOperandSegments, Graph_LibraryCall, AllTypesMatch<["query", "d_query"]>,
    AllTypesMatch<["key", "d_key"]>, AllTypesMatch<["value", "d_value"]>, AllTypesMatch<["output",
    "d_output"]>, Graph_DefinesLocalForm, Graph_Defines<[Graph_Cost]>]>, Graph_BlockOf<"Query"> {
  let summary = "The gradients of an attention's query, key and value";
  let description = [{
    ```mlir
    %dq, %dk, %dv = graph.attention_grad %q, %k, %v, %out, %lse, %dout <scale = 0.5 : f32>
        : (tensor<1x8x2x4xf32>, tensor<1x8x2x4xf32>, tensor<1x8x2x4xf32>,
           tensor<1x8x2x4xf32>, tensor<1x2x8xf32>, tensor<1x8x2x4xf32>)
        -> (tensor<1x8x2x4xf32>, tensor<1x8x2x4xf32>, tensor<1x8x2x4xf32>)
    ```
  }];
  let arguments = (ins Graph_Reals:$query, Graph_Reals:$key, Graph_Reals:$value,
                       Graph_Reals:$output, Graph_F32Tensor:$lse, Graph_Reals:$d_output,
                       Optional<Graph_Integers>:$random, Optional<Graph_Integers>:$origin,
                       Optional<Graph_Integers>:$spans, Graph_AttentionAttr:$settings);
  let results = (outs Graph_Reals:$d_query, Graph_Reals:$d_key, Graph_Reals:$d_value);
  let assemblyFormat = [{
    $query `,` $key `,` $value `,` $output `,` $lse `,` $d_output (`random` $random^)?
    (`origin` $origin^)? (`spans` $spans^)? $settings attr-dict
    `:` functional-type(operands, results)
  }];
}

def Graph_EmbeddingOp : Graph_CompositeOp<"embedding", [
    AllElementTypesMatch<["table", "result"]>, Graph_Recomputed, Graph_Stateless,
    Graph_DefinesLocalForm, Graph_Defines<[Graph_Derivative, Graph_Precision, Graph_Cost]>]> {
  let summary = "The table's row for each id";
  let description = [{
    The row of `padding_id` gets no gradient from look-ups. An `exact` table stays f32 in any
    precision.

    ```mlir
    %x = graph.embedding %table[%ids] : (tensor<256x64xf32>, tensor<2x8xi32>) -> tensor<2x8x64xf32>
    ```
  }];
  let arguments = (ins Graph_Reals:$table, Graph_Integers:$ids,
                       OptionalAttr<Graph_Count>:$padding_id, UnitAttr:$exact);
  let syntax = "$table `[` $ids `]`";
}

def Graph_ScatterAddOp : Graph_CompositeOp<"scatter_add", [
    AllTypesMatch<["init", "result"]>, Graph_DenseCall, Graph_StaysF32, Graph_Cheap,
    Graph_DefinesLocalForm, Graph_Defines<[Graph_Derivative]>]> {
  let summary = "Adds each row to the table's row for its id, unless that is `skipped_id`";
  let description = [{
    An embedding's gradient. The result takes `init`'s place in memory.

    ```mlir
    %sums = graph.scatter_add %zeros[%ids], %dx
        : (tensor<256x64xf32>, tensor<2x8xi32>, tensor<2x8x64xbf16>) -> tensor<256x64xf32>
    ```
  }];
  let arguments = (ins Graph_F32Tensor:$init, Graph_Integers:$ids, Graph_Reals:$rows,
                       OptionalAttr<Graph_Count>:$skipped_id);
  let results = (outs Graph_F32Tensor:$result);
  let syntax = "$init `[` $ids `]` `,` $rows";
}

def Graph_ScatterOp : Graph_CompositeOp<"scatter", [
    AllTypesMatch<["init", "result"]>, AllElementTypesMatch<["init", "rows"]>, Graph_DenseCall,
    Graph_StaysF32, Graph_Cheap, Graph_Defines<[Graph_Derivative, Graph_ShardingRule]>]> {
  let summary = "Puts each row in the place of the table's row for its id, unless that is negative";
  let description = [{
    It fills a KV cache. No other id comes twice. The result takes `init`'s place in memory.

    ```mlir
    %cache = graph.scatter %old[%places], %keys
        : (tensor<512x64xbf16>, tensor<4xi32>, tensor<4x64xbf16>) -> tensor<512x64xbf16>
    ```
  }];
  let arguments = (ins Graph_Reals:$init, Graph_Integers:$ids, Graph_Reals:$rows);
  let syntax = "$init `[` $ids `]` `,` $rows";
}

def Graph_MoveRowsOp : Graph_CompositeOp<"move_rows", [
    AllElementTypesMatch<["input", "result"]>, Graph_Cheap,
    Graph_Defines<[Graph_Derivative, Graph_ShardingRule, Graph_Precision, Graph_Expansion]>]> {
  let summary = "Gathers vectors within each sequence, with zeros where it takes none";
  let description = [{
    `input` is [batch, n, width], and the result [batch, m, width]. `sources`, [batch, m], has each
    place's vector, and `targets`, [batch, n], each vector's place; a negative number means none. As
    each is the other's inverse, the gradient is the same op with the two swapped.

    ```mlir
    %placed = graph.move_rows %patches from %sources to %targets
        : (tensor<2x4x64xf32>, tensor<2x16xi32>, tensor<2x4xi32>) -> tensor<2x16x64xf32>
    ```
  }];
  let arguments = (ins Graph_Reals:$input, Graph_Integers:$sources, Graph_Integers:$targets);
  let syntax = "$input `from` $sources `to` $targets";
}

def Graph_PrefixSumOp : Graph_CompositeOp<"prefix_sum", [
    AllTypesMatch<["input", "result"]>, Graph_StaysF32, Graph_Cheap, Graph_DefinesLocalForm,
    Graph_Defines<[Graph_Derivative, Graph_Expansion]>]>, Graph_BlockOf<"Input"> {
  let summary = "An exclusive cumulative sum along one dimension";
  let description = [{
    ```mlir
    %earlier = graph.prefix_sum %counts along 1 : tensor<2x16x8xf32>
    ```
  }];
  let arguments = (ins Graph_F32Tensor:$input, Graph_Count:$dimension);
  let results = (outs Graph_F32Tensor:$result);
  let assemblyFormat = "$input `along` $dimension attr-dict `:` type($result)";
}

def Graph_LogitsOp : Graph_CompositeOp<"logits", [
    AttrSizedOperandSegments, Graph_Recomputed, Graph_Stateless, Graph_DefinesLocalForm,
    Graph_Defines<[Graph_Derivative, Graph_Precision, Graph_Cost]>]>, Graph_BlockOf<"Weight"> {
  let summary = "hidden x weight^T + bias, but for the rows of `weight` that are padding";
  let description = [{
    It holds the logits of all tokens at once, so training is better served by `graph.loss_head`.

    ```mlir
    %logits = graph.logits %hidden, %weight : (tensor<2x1x64xf32>, tensor<128x64xf32>) -> tensor<2x1x100xf32>
    ```
  }];
  let arguments = (ins Graph_Reals:$hidden, Graph_Reals:$weight, Optional<Graph_Reals>:$bias,
                       Variadic<Graph_Reals>:$adapter, OptionalAttr<Graph_HeadAttr>:$settings);
  let results = (outs Graph_F32Tensor:$result);
  let syntax = "$hidden `,` $weight (`bias` $bias^)? (`adapter` $adapter^)?";
}

class Graph_LossOp<string mnemonic, dag own, string format, list<Trait> traits>
    : Graph_CompositeOp<mnemonic, traits # [AttrSizedOperandSegments, IsolatedFromAbove,
                                            Graph_DefinesLocalForm]>, Graph_BlockOf<"Weight"> {
  let arguments = !con((ins Graph_Reals:$hidden, Graph_Reals:$weight, Graph_Integers:$targets), own,
                       (ins Optional<Graph_Reals>:$bias, Variadic<Graph_Reals>:$adapter,
                            Optional<0DTensorOf<[F32]>>:$scale, Variadic<Graph_Reals>:$teacher,
                            Graph_Count:$vocabulary, OptionalAttr<Graph_HeadAttr>:$settings,
                            OptionalAttr<Graph_HeadAttr>:$teacher_settings));
  let regions = (region SizedRegion<1>:$body);
  let syntax = "$hidden `,` $weight `,` $targets " # format # " (`bias` $bias^)? (`adapter` $adapter^)?"
               # " (`scale` $scale^)? (`teacher` $teacher^)?";
  let types = "functional-type(operands, results) $body";
  let hasRegionVerifier = 1;
}

def Graph_LossHeadOp : Graph_LossOp<"loss_head", (ins), "", [
    Graph_Saved, Graph_Stateless, Graph_Defines<[Graph_Derivative, Graph_Precision, Graph_Cost]>,
    DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmBlockArgumentNames"]>]> {
  let summary = "A linear layer fused with a loss, which its body computes from one token's logits";
  let description = [{
    The logits are hidden x weight^T + bias. Rows of `weight` from `vocabulary` on are padding. An
    `adapter` is two low-rank matrices, like `hidden` and `weight`, whose matmul is added to the
    logits. A token with a negative target gives 0, and no gradient. A `scale`, such as the inverse of
    a temperature, multiplies the finished logits.

    A `teacher` is another model's hidden states, weight and any bias. Its logits are the body's fifth
    argument, and are made beside the head's own. Neither it nor the scale takes a gradient.

    The body is written for one token and the whole vocabulary, in any layout. It takes the logits,
    their log-sum-exp, the target and its log-probability, and yields a scalar. It holds elementwise
    ops, literals, `graph.iota`, `graph.broadcast` and `graph.reduce`. This is cross-entropy:

    ```mlir
    %losses = graph.loss_head %hidden, %weight, %targets {vocabulary = 100}
        : (tensor<2x8x64xf32>, tensor<128x64xf32>, tensor<2x8xi32>) -> tensor<2x8xf32> {
    ^bb0(%logits: tensor<100xf32>, %lse: tensor<f32>, %target: tensor<i32>, %log_prob: tensor<f32>):
      %loss = arith.negf %log_prob : tensor<f32>
      graph.yield %loss : tensor<f32>
    }
    ```
  }];
  let results = (outs Graph_F32Tensor:$result);
}

def Graph_LossHeadGradOp : Graph_LossOp<"loss_head_grad", (ins Graph_F32Tensor:$d_result),
                                        "`,` $d_result", [
    AllTypesMatch<["hidden", "d_hidden"]>, AllShapesMatch<["weight", "d_weight"]>]> {
  let summary = "The gradients of a loss head's hidden states and weight, then of its bias and adapter";
  let description = [{
    Its body is a copy of the head's.

    ```mlir
    %dh, %dw = graph.loss_head_grad %hidden, %weight, %targets, %dlogp {vocabulary = 100}
        : (tensor<2x8x64xf32>, tensor<128x64xf32>, tensor<2x8xi32>, tensor<2x8xf32>)
        -> (tensor<2x8x64xf32>, tensor<128x64xf32>) {
    ^bb0(%logits: tensor<100xf32>, %lse: tensor<f32>, %target: tensor<i32>, %log_prob: tensor<f32>):
      graph.yield %log_prob : tensor<f32>
    }
    ```
  }];
  let results = (outs Graph_Reals:$d_hidden, Graph_F32Tensor:$d_weight,
                      Variadic<Graph_Reals>:$d_others);
}
