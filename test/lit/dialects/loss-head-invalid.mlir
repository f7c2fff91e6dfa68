// RUN: lfc-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<3x4xf32>, %t: tensor<3xi32>) {
  // expected-error @+1 {{needs a body that takes one token's logits}}
  %0 = graph.loss_head %x, %x, %t {vocabulary = 3} : (tensor<3x4xf32>, tensor<3x4xf32>, tensor<3xi32>) -> tensor<3xf32> {
  ^bb0(%logits: tensor<3x3xf32>, %logsumexp: tensor<f32>, %target: tensor<i32>, %log_prob: tensor<f32>):
    graph.yield %log_prob : tensor<f32>
  }
  return
}

// -----

func.func @f(%x: tensor<3x4xf32>, %t: tensor<3xi32>) {
  %0 = graph.loss_head %x, %x, %t {vocabulary = 3} : (tensor<3x4xf32>, tensor<3x4xf32>, tensor<3xi32>) -> tensor<3xf32> {
  ^bb0(%logits: tensor<3xf32>, %logsumexp: tensor<f32>, %target: tensor<i32>, %log_prob: tensor<f32>):
    // expected-error @+1 {{but a loss sees one token: its tensors are scalars or vectors of 3}}
    %all = graph.broadcast %logits [1] : tensor<3xf32> -> tensor<3x3xf32>
    graph.yield %log_prob : tensor<f32>
  }
  return
}

// -----

func.func @f(%x: tensor<3x4xf32>, %t: tensor<3xi32>) {
  %0 = graph.loss_head %x, %x, %t {vocabulary = 3} : (tensor<3x4xf32>, tensor<3x4xf32>, tensor<3xi32>) -> tensor<3xf32> {
  ^bb0(%logits: tensor<3xf32>, %logsumexp: tensor<f32>, %target: tensor<i32>, %log_prob: tensor<f32>):
    // expected-error @+1 {{cannot be part of a loss}}
    %all = graph.input "targets" : tensor<3xi32>
    graph.yield %log_prob : tensor<f32>
  }
  return
}

// -----

func.func @f(%x: tensor<3x4xf32>, %t: tensor<3xi32>) {
  // expected-note @+1 {{region isolation}}
  %0 = graph.loss_head %x, %x, %t {vocabulary = 3} : (tensor<3x4xf32>, tensor<3x4xf32>, tensor<3xi32>) -> tensor<3xf32> {
  ^bb0(%logits: tensor<3xf32>, %logsumexp: tensor<f32>, %target: tensor<i32>, %log_prob: tensor<f32>):
    // expected-error @+1 {{using value defined outside the region}}
    %all = graph.reduce sum %x [0, 1] : tensor<3x4xf32> -> tensor<f32>
    graph.yield %log_prob : tensor<f32>
  }
  return
}
