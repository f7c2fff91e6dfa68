// RUN: lfc-opt %s --pad-vocabulary=multiple=8 | FileCheck %s

// CHECK: graph.parameter @tied : tensor<16x4xf32> {{.*}} shape = [11, 4]
// CHECK: graph.parameter @positions : tensor<3x4xf32>
graph.parameter @tied : tensor<11x4xf32> ["vocabulary", "hidden"] [#graph.segment<name = "tied", shape = [11, 4], mean = 0.0 : f32, deviation = 0.02 : f32>]
graph.parameter @positions : tensor<3x4xf32> ["positions", "hidden"] [#graph.segment<name = "positions", shape = [3, 4], mean = 0.0 : f32, deviation = 0.02 : f32>]

// CHECK: graph.embedding {{.*}} (tensor<16x4xf32>, tensor<2xi32>)
// CHECK: graph.embedding {{.*}} (tensor<3x4xf32>, tensor<2xi32>)
// CHECK: graph.loss_head {{.*}} {vocabulary = 11 : i64} : (tensor<2x4xf32>, tensor<16x4xf32>,
func.func @train() {
  %ids = graph.input "tokens" : tensor<2xi32>
  %table = graph.weight @tied : tensor<11x4xf32>
  %words = graph.embedding %table[%ids] : (tensor<11x4xf32>, tensor<2xi32>) -> tensor<2x4xf32>
  %other = graph.weight @positions : tensor<3x4xf32>
  %places = graph.embedding %other[%ids] : (tensor<3x4xf32>, tensor<2xi32>) -> tensor<2x4xf32>
  %head = graph.weight @tied : tensor<11x4xf32>
  %loss = graph.loss_head %words, %head, %ids {vocabulary = 11} : (tensor<2x4xf32>, tensor<11x4xf32>, tensor<2xi32>) -> tensor<2xf32> {
  ^bb0(%logits: tensor<11xf32>, %lse: tensor<f32>, %target: tensor<i32>, %log_prob: tensor<f32>):
    graph.yield %log_prob : tensor<f32>
  }
  return
}
