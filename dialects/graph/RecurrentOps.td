// What a state-space or linear-attention layer does along the sequence. Each op stays whole until it has been
// differentiated and shared among ranks, and is then written out in matmuls and primitives, unless
// the target has kernels for it.

include "dialects/graph/Rules.td"

def Graph_ConvolutionOp : Graph_CompositeOp<"convolution", [
    AllTypesMatch<["input", "result"]>, Graph_StaysF32, Graph_Recomputed,
    Graph_Defines<[Graph_Derivative, Graph_ShardingRule, Graph_Cost, Graph_Decode, Graph_Expansion]>]> {
  let summary = "A causal depthwise convolution along the sequence";
  let description = [{
    `input` is [batch, sequence, channels], and `weight` [channels, 1, kernel size], whose last
    element is for the token itself. What lies before a sequence's start counts as zero. In packed
    sequences so does what lies before a sample's: `positions` is [batch, sequence], and has each
    token's place in its sample.

    ```mlir
    %y = graph.convolution %x, %w : (tensor<2x16x8xf32>, tensor<8x1x4xf32>) -> tensor<2x16x8xf32>
    ```
  }];
  let arguments = (ins Graph_F32Tensor:$input, Graph_F32Tensor:$weight,
                       Optional<Graph_Integers>:$positions);
  let results = (outs Graph_F32Tensor:$result);
  let syntax = "$input `,` $weight (`positions` $positions^)?";
}

def Graph_ConvolutionGradOp : Graph_CompositeOp<"convolution_grad", [
    AllTypesMatch<["input", "d_result", "d_input"]>, AllTypesMatch<["weight", "d_weight"]>,
    Graph_Defines<[Graph_ShardingRule, Graph_Expansion]>]> {
  let summary = "The gradients of a convolution's input and weight";
  let description = [{
    ```mlir
    %dx, %dw = graph.convolution_grad %x, %w, %dy
        : (tensor<2x16x8xf32>, tensor<8x1x4xf32>, tensor<2x16x8xf32>)
        -> (tensor<2x16x8xf32>, tensor<8x1x4xf32>)
    ```
  }];
  let arguments = (ins Graph_F32Tensor:$input, Graph_F32Tensor:$weight, Graph_F32Tensor:$d_result,
                       Optional<Graph_Integers>:$positions);
  let results = (outs Graph_F32Tensor:$d_input, Graph_F32Tensor:$d_weight);
  let syntax = "$input `,` $weight `,` $d_result (`positions` $positions^)?";
}

def Graph_ScanOp : Graph_CompositeOp<"scan", [
    AttrSizedOperandSegments, AllTypesMatch<["value", "output"]>, Graph_RecomputedWithLayer,
    Graph_LibraryCall, Graph_Defines<[Graph_Derivative, Graph_ShardingRule, Graph_Precision,
    Graph_Cost, Graph_Decode, Graph_Expansion]>]> {
  let summary = "A state for each head, which decays, takes in value x key^T, and is read by a query";
  let description = [{
    Along the sequence, state = exp(log_decay) x state + value x key^T, and output = state x query.

    `value` and `output` are [batch, sequence, heads, size]. `log_decay` is [batch, sequence, heads],
    and not above 0. `query` and `key` are [batch, sequence, groups, state size], and consecutive
    heads share a group. The work is done `chunk` tokens at a time, which changes only the rounding.

    Any `scales` are Mamba's time step and skip, each in the shape of `log_decay`. The state then takes
    in step x value x key^T, and skip x value is added to the output.

    With a `count`, there is one sequence, and only so many of its tokens are read and computed.

    The state starts at zero, and again wherever `positions`, as a convolution has them, is 0. A
    scan of one chunk may instead go on from a `state`, [batch, heads, size, state size], and then
    gives the `next_state` too.

    ```mlir
    %y = graph.scan %q, %k, %v, %a {chunk = 64}
        : (tensor<1x512x2x16xf32>, tensor<1x512x2x16xf32>, tensor<1x512x8x32xf32>,
           tensor<1x512x8xf32>) -> tensor<1x512x8x32xf32>
    ```
  }];
  let arguments = (ins Graph_Reals:$query, Graph_Reals:$key, Graph_Reals:$value,
                       Graph_F32Tensor:$log_decay, Variadic<Graph_F32Tensor>:$scales,
                       Optional<Graph_Integers>:$positions, Optional<Graph_F32Tensor>:$state,
                       Optional<Graph_Integers>:$count, Graph_Count:$chunk);
  let results = (outs Graph_Reals:$output, Optional<Graph_F32Tensor>:$next_state);
  let syntax = [{$query `,` $key `,` $value `,` $log_decay (`scales` $scales^)?
                 (`positions` $positions^)? (`from` $state^)? (`count` $count^)?}];
}

def Graph_ScanGradOp : Graph_CompositeOp<"scan_grad", [
    AttrSizedOperandSegments, Graph_LibraryCall, AllTypesMatch<["query", "d_query"]>, AllTypesMatch<["key", "d_key"]>,
    AllTypesMatch<["value", "d_output", "d_value"]>, AllTypesMatch<["log_decay", "d_log_decay"]>,
    Graph_Defines<[Graph_ShardingRule, Graph_Cost, Graph_Expansion]>]> {
  let summary = "The gradients of a scan's query, key, value, decay and scales";
  let description = [{
    It recomputes the states, so the forward pass saves none.

    ```mlir
    %dq, %dk, %dv, %da = graph.scan_grad %q, %k, %v, %a, %dy {chunk = 4}
        : (tensor<1x8x1x5xf32>, tensor<1x8x1x5xf32>, tensor<1x8x2x4xf32>, tensor<1x8x2xf32>,
           tensor<1x8x2x4xf32>)
        -> (tensor<1x8x1x5xf32>, tensor<1x8x1x5xf32>, tensor<1x8x2x4xf32>, tensor<1x8x2xf32>)
    ```
  }];
  let arguments = (ins Graph_Reals:$query, Graph_Reals:$key, Graph_Reals:$value,
                       Graph_F32Tensor:$log_decay, Graph_Reals:$d_output,
                       Variadic<Graph_F32Tensor>:$scales, Optional<Graph_Integers>:$positions,
                       Optional<Graph_Integers>:$count, Graph_Count:$chunk);
  let results = (outs Graph_Reals:$d_query, Graph_Reals:$d_key, Graph_Reals:$d_value,
                      Graph_F32Tensor:$d_log_decay, Variadic<Graph_F32Tensor>:$d_scales);
  let syntax = [{$query `,` $key `,` $value `,` $log_decay `,` $d_output (`scales` $scales^)?
                 (`positions` $positions^)? (`count` $count^)?}];
}

def Graph_DeltaRuleOp : Graph_CompositeOp<"delta_rule", [
    AttrSizedOperandSegments, AllTypesMatch<["value", "output"]>, Graph_RecomputedWithLayer,
    Graph_LibraryCall, Graph_Defines<[Graph_Derivative, Graph_ShardingRule, Graph_Precision,
    Graph_Cost, Graph_Decode, Graph_Expansion]>]> {
  let summary = "The gated delta rule: a state for each head, which decays, and is corrected to map each key to its value";
  let description = [{
    A state is [key size, value size]. For each token in turn:

        state = exp(log_decay) x state
        state = state + beta x key x (value - state^T x key)^T
        output = state^T x query

    `value` and `output` are [batch, sequence, heads, value size], and `beta` [batch, sequence, heads].
    `query` and `key` are [batch, sequence, groups, key size], and consecutive heads share a group.
    `log_decay` is not above 0. It has the shape of `beta`, or a last dimension of the key size too, for
    a decay of each row of the state. The work is done `chunk` tokens at a time, a power of two, which
    changes only the rounding.

    The state starts at zero, and again wherever `positions`, as a convolution has them, is 0. It may
    instead go on from a `state`, [batch, heads, key size, value size], and then gives the `next_state` too.
    A `count` is as a scan's.

    ```mlir
    %y = graph.delta_rule %q, %k, %v, %g, %beta {chunk = 64}
        : (tensor<1x512x2x16xf32>, tensor<1x512x2x16xf32>, tensor<1x512x4x32xf32>,
           tensor<1x512x4xf32>, tensor<1x512x4xf32>) -> tensor<1x512x4x32xf32>
    ```
  }];
  let arguments = (ins Graph_Reals:$query, Graph_Reals:$key, Graph_Reals:$value,
                       Graph_F32Tensor:$log_decay, Graph_F32Tensor:$beta,
                       Optional<Graph_Integers>:$positions, Optional<Graph_F32Tensor>:$state,
                       Optional<Graph_Integers>:$count, Graph_Count:$chunk);
  let results = (outs Graph_Reals:$output, Optional<Graph_F32Tensor>:$next_state);
  let syntax = [{$query `,` $key `,` $value `,` $log_decay `,` $beta (`positions` $positions^)?
                 (`from` $state^)? (`count` $count^)?}];
}

def Graph_DeltaRuleGradOp : Graph_CompositeOp<"delta_rule_grad", [
    AttrSizedOperandSegments, Graph_LibraryCall,
    AllTypesMatch<["query", "d_query"]>, AllTypesMatch<["key", "d_key"]>,
    AllTypesMatch<["value", "d_output", "d_value"]>, AllTypesMatch<["log_decay", "d_log_decay"]>,
    AllTypesMatch<["beta", "d_beta"]>,
    Graph_Defines<[Graph_ShardingRule, Graph_Cost, Graph_Expansion]>]> {
  let summary = "The gradients of a delta rule's query, key, value, decay and beta";
  let description = [{
    It recomputes the states, so the forward pass saves none.

    ```mlir
    %dq, %dk, %dv, %dg, %dbeta = graph.delta_rule_grad %q, %k, %v, %g, %beta, %dy {chunk = 4}
        : (tensor<1x8x1x5xf32>, tensor<1x8x1x5xf32>, tensor<1x8x2x4xf32>, tensor<1x8x2xf32>,
           tensor<1x8x2xf32>, tensor<1x8x2x4xf32>)
        -> (tensor<1x8x1x5xf32>, tensor<1x8x1x5xf32>, tensor<1x8x2x4xf32>, tensor<1x8x2xf32>,
            tensor<1x8x2xf32>)
    ```
  }];
  let arguments = (ins Graph_Reals:$query, Graph_Reals:$key, Graph_Reals:$value,
                       Graph_F32Tensor:$log_decay, Graph_F32Tensor:$beta, Graph_Reals:$d_output,
                       Optional<Graph_Integers>:$positions, Optional<Graph_Integers>:$count,
                       Graph_Count:$chunk);
  let results = (outs Graph_Reals:$d_query, Graph_Reals:$d_key, Graph_Reals:$d_value,
                      Graph_F32Tensor:$d_log_decay, Graph_F32Tensor:$d_beta);
  let syntax = [{$query `,` $key `,` $value `,` $log_decay `,` $beta `,` $d_output
                 (`positions` $positions^)? (`count` $count^)?}];
}
