// Attention over the keys that an indexer chooses for each query, as in DeepSeek-V3.2. Each op stays
// whole until it has been differentiated and shared among ranks.

include "dialects/graph/Rules.td"

def Graph_ChooseKeysOp : Graph_CompositeOp<"choose_keys", [
    Graph_NoGradient, Graph_Saved, Graph_Defines<[Graph_ShardingRule, Graph_Precision, Graph_Cost,
    Graph_Decode, Graph_Expansion]>]> {
  let summary = "For each query, the keys that an indexer scores highest";
  let description = [{
    A key's score is the sum over heads of weight x relu(query . key). `query` is
    [batch, queries, heads, size], `key` [batch, keys, size], and `weights` [batch, queries, heads].

    A query sees the keys up to its own, whose index `places` has. With `spans`, which are the
    queries' own and otherwise as `graph.attention` has them, it sees only those of its sample.

    The result is [batch, queries, count]: keys' indices in rising order, and then -1 if the query sees
    too few. Of keys that tie, the earlier is taken. On a ring, keys are numbered as they lie once
    gathered from its ranks.

    ```mlir
    %chosen = graph.choose_keys %q, %k, %w at %places
        : (tensor<1x64x4x16xf32>, tensor<1x64x16xf32>, tensor<1x64x4xf32>, tensor<1x64xi32>)
        -> tensor<1x64x8xi32>
    ```
  }];
  let arguments = (ins Graph_Reals:$query, Graph_Reals:$key, Graph_F32Tensor:$weights,
                       Graph_Integers:$places, Optional<Graph_Integers>:$spans);
  let results = (outs Graph_Integers:$result);
  let syntax = "$query `,` $key `,` $weights `at` $places (`spans` $spans^)?";
}

def Graph_SparseAttentionOp : Graph_CompositeOp<"sparse_attention", [
    Graph_RecomputedWithLayer, Graph_RunsInBf16, Graph_Defines<[Graph_Derivative, Graph_ShardingRule,
    Graph_Cost, Graph_Decode, Graph_Expansion]>]> {
  let summary = "Latent attention over chosen keys, at a cost that follows their count";
  let description = [{
    `latent` is [batch, keys, rank + shared]. `up`, [heads x (own + value size), rank], maps its first
    part to each head's own part of a key and to its value. The second part ends every head's key.
    `query` is [batch, queries, heads, own + shared], and the result [batch, queries, heads, value size].
    `chosen` is what `graph.choose_keys` gives.

    Keys and values are never formed: `up` is applied to the queries and the results instead.

    ```mlir
    %out = graph.sparse_attention %q, %latent, %up over %chosen {scale = 0.25 : f32}
        : (tensor<1x64x2x16xf32>, tensor<1x64x36xf32>, tensor<40x32xf32>, tensor<1x64x8xi32>)
        -> tensor<1x64x2x8xf32>
    ```
  }];
  let arguments = (ins Graph_Reals:$query, Graph_Reals:$latent, Graph_Reals:$up,
                       Graph_Integers:$chosen, F32Attr:$scale);
  let syntax = "$query `,` $latent `,` $up `over` $chosen";
}

def Graph_SparseAttentionGradOp : Graph_CompositeOp<"sparse_attention_grad", [
    AllTypesMatch<["query", "d_query"]>, AllTypesMatch<["latent", "d_latent"]>,
    AllShapesMatch<["up", "d_up"]>, Graph_Defines<[Graph_ShardingRule, Graph_Cost, Graph_Expansion]>]> {
  let summary = "The gradients of a sparse attention's query, latent and weight";
  let description = [{
    It recomputes the scores, so the forward pass saves none.

    ```mlir
    %dq, %dlatent, %dup = graph.sparse_attention_grad %q, %latent, %up, %dout over %chosen {scale = 0.25 : f32}
        : (tensor<1x64x2x16xf32>, tensor<1x64x36xf32>, tensor<40x32xf32>, tensor<1x64x2x8xf32>,
           tensor<1x64x8xi32>) -> (tensor<1x64x2x16xf32>, tensor<1x64x36xf32>, tensor<40x32xf32>)
    ```
  }];
  let arguments = (ins Graph_Reals:$query, Graph_Reals:$latent, Graph_Reals:$up,
                       Graph_Reals:$d_result, Graph_Integers:$chosen, F32Attr:$scale);
  let results = (outs Graph_Reals:$d_query, Graph_Reals:$d_latent, Graph_F32Tensor:$d_up);
  let syntax = "$query `,` $latent `,` $up `,` $d_result `over` $chosen";
}
