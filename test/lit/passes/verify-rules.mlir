// RUN: lfc-opt %s --verify-rules --split-input-file --verify-diagnostics

func.func @upstream(%x: tensor<4xf32>) {
  %one = arith.constant dense<1.0> : tensor<4xf32>
  %y = math.powf %x, %one : tensor<4xf32>
  graph.report "y", %y : tensor<4xf32>
  return
}

// -----

func.func @optimizer_op(%x: tensor<4x4xf32>) {
  // expected-error @+1 {{'graph.orthogonalize' op cannot be part of a model, since it does not implement DerivativeOpInterface}}
  %y = graph.orthogonalize %x : tensor<4x4xf32>
  return
}

// -----

func.func @one_ranks_op(%x: tensor<4x4xf32>) {
  // expected-error @+1 {{does not implement ShardingRuleOpInterface}}
  %y = graph.strip_sum %x : tensor<4x4xf32> -> tensor<2x4xf32>
  return
}
