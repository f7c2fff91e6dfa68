// Attention over the keys that an indexer chooses for each query, as in DeepSeek-V3.2, and over
// compressed ones, as in V4. Each op stays whole until it has been differentiated and shared among ranks.

include "dialects/graph/Rules.td"

def Graph_ChooseKeysOp : Graph_CompositeOp<"choose_keys", [
    Graph_NoGradient, Graph_Saved, Graph_Defines<[Graph_ShardingRule, Graph_Precision, Graph_Cost,
    Graph_Decode, Graph_Expansion]>]> {
  let summary = "For each query, the keys that an indexer scores highest";
  let description = [{
    A key's score is the sum over heads of weight x relu(query . key). `query` is
    [batch, queries, heads, size], `key` [batch, keys, size], and `weights` [batch, queries, heads].

    A query sees the keys up to its own, whose index `places` has. With `spans`, which are the
    queries' own and otherwise as `graph.attention` has them, it sees only those of its sample. With a
    `stride`, only the last token of each run of so many in a sample has a key, as after `graph.compress`,
    and `spans` are the keys'.

    The result is [batch, queries, count]: keys' indices in rising order, and then -1 if the query sees
    too few. Of keys that tie, the earlier is taken.

    ```mlir
    %chosen = graph.choose_keys %q, %k, %w at %places
        : (tensor<1x64x4x16xf32>, tensor<1x64x16xf32>, tensor<1x64x4xf32>, tensor<1x64xi32>)
        -> tensor<1x64x8xi32>
    ```
  }];
  let arguments = (ins Graph_Reals:$query, Graph_Reals:$key, Graph_F32Tensor:$weights,
                       Graph_Integers:$places, Optional<Graph_Integers>:$spans,
                       DefaultValuedAttr<Graph_Count, "1">:$stride);
  let results = (outs Graph_Integers:$result);
  let syntax = "$query `,` $key `,` $weights `at` $places (`spans` $spans^)?";
}

def Graph_CompressOp : Graph_CompositeOp<"compress", [
    AllTypesMatch<["values", "logits"]>, Graph_StaysF32, Graph_RecomputedWithLayer, Graph_NoFlops,
    Graph_Defines<[Graph_Derivative, Graph_ShardingRule, Graph_Decode, Graph_Expansion]>]> {
  let summary = "Pools each run of tokens into its last, by a softmax for each channel";
  let description = [{
    `positions` cut each sample into runs of `stride` tokens. `values` and `logits` are
    [batch, sequence, runs x size], and the result [batch, sequence, size].

    The token that ends a run gets the mean of the values of its sample's last `runs` runs, weighted
    by the softmax of their logits. The earliest of those runs gives its first `size` channels, the
    next its second, and so on. Any other token gets zeros.

    ```mlir
    %pooled = graph.compress %values, %logits at %positions {stride = 4}
        : (tensor<1x64x32xf32>, tensor<1x64x32xf32>, tensor<1x64xi32>) -> tensor<1x64x16xf32>
    ```
  }];
  let arguments = (ins Graph_F32Tensor:$values, Graph_F32Tensor:$logits, Graph_Integers:$positions,
                       Graph_Count:$stride);
  let results = (outs Graph_F32Tensor:$result);
  let syntax = "$values `,` $logits `at` $positions";
}

def Graph_CompressGradOp : Graph_CompositeOp<"compress_grad", [
    AllTypesMatch<["values", "logits", "d_values", "d_logits"]>,
    Graph_Defines<[Graph_ShardingRule, Graph_Expansion]>]> {
  let summary = "The gradients of a compression's values and logits";
  let description = [{
    ```mlir
    %dvalues, %dlogits = graph.compress_grad %values, %logits, %dpooled at %positions {stride = 4}
        : (tensor<1x64x32xf32>, tensor<1x64x32xf32>, tensor<1x64x16xf32>, tensor<1x64xi32>)
        -> (tensor<1x64x32xf32>, tensor<1x64x32xf32>)
    ```
  }];
  let arguments = (ins Graph_F32Tensor:$values, Graph_F32Tensor:$logits, Graph_F32Tensor:$d_result,
                       Graph_Integers:$positions, Graph_Count:$stride);
  let results = (outs Graph_F32Tensor:$d_values, Graph_F32Tensor:$d_logits);
  let syntax = "$values `,` $logits `,` $d_result `at` $positions";
}

def Graph_SparseAttentionOp : Graph_CompositeOp<"sparse_attention", [
    AttrSizedOperandSegments, Graph_RecomputedWithLayer, Graph_Defines<[Graph_Derivative,
    Graph_ShardingRule, Graph_Precision, Graph_Cost, Graph_Decode, Graph_Expansion]>]> {
  let summary = "Latent attention over chosen keys, at a cost that follows their count";
  let description = [{
    `latent` is [batch, keys, rank + shared]. `up`, [heads x (own + value size), rank], maps its first
    part to each head's own part of a key and to its value. The second part ends every head's key.
    `query` is [batch, queries, heads, own + shared], and the result [batch, queries, heads, value size].
    Keys and values are never formed: `up` is applied to the queries and the results instead.

    Without `up`, a latent is itself every head's key and value. A token may then have several, side by
    side, and they are numbered token by token.

    `chosen` lists each query's keys, with -1 for none. A task that generates may leave it out, for all
    keys up to the query's own. `sinks` are as in `graph.attention`.

    ```mlir
    %out = graph.sparse_attention %q, %latent, %up over %chosen {scale = 0.25 : f32}
        : (tensor<1x64x2x16xf32>, tensor<1x64x36xf32>, tensor<40x32xf32>, tensor<1x64x8xi32>)
        -> tensor<1x64x2x8xf32>
    ```
  }];
  let arguments = (ins Graph_Reals:$query, Graph_Reals:$latent, Optional<Graph_Reals>:$up,
                       Optional<Graph_F32Tensor>:$sinks, Optional<Graph_Integers>:$chosen,
                       F32Attr:$scale);
  let syntax = "$query `,` $latent (`,` $up^)? (`sinks` $sinks^)? (`over` $chosen^)?";
}

def Graph_SparseAttentionGradOp : Graph_CompositeOp<"sparse_attention_grad", [
    AttrSizedOperandSegments, AllTypesMatch<["query", "d_query"]>, AllTypesMatch<["latent", "d_latent"]>,
    Graph_Defines<[Graph_ShardingRule, Graph_Cost, Graph_Expansion]>]> {
  let summary = "The gradients of a sparse attention's query and latent, then of any weight and sinks";
  let description = [{
    It recomputes the scores, so the forward pass saves none.

    ```mlir
    %dq, %dlatent, %dup = graph.sparse_attention_grad %q, %latent, %up over %chosen, %dout {scale = 0.25 : f32}
        : (tensor<1x64x2x16xf32>, tensor<1x64x36xf32>, tensor<40x32xf32>, tensor<1x64x8xi32>,
           tensor<1x64x2x8xf32>) -> (tensor<1x64x2x16xf32>, tensor<1x64x36xf32>, tensor<40x32xf32>)
    ```
  }];
  let arguments = (ins Graph_Reals:$query, Graph_Reals:$latent, Optional<Graph_Reals>:$up,
                       Optional<Graph_F32Tensor>:$sinks, Graph_Integers:$chosen,
                       Graph_Reals:$d_result, F32Attr:$scale);
  let results = (outs Graph_Reals:$d_query, Graph_Reals:$d_latent, Variadic<Graph_F32Tensor>:$d_others);
  let syntax = "$query `,` $latent (`,` $up^)? (`sinks` $sinks^)? `over` $chosen `,` $d_result";
}
