// RUN: lfc-opt %s --merge-projections --split-input-file | FileCheck %s

// CHECK:      graph.parameter @"attn.q.weight+k.weight" : tensor<12x4xf32> ["heads+kv_heads", "hidden"]
// CHECK-SAME:   name = "attn.q.weight", shape = [8, 4], mean
// CHECK-SAME:   name = "attn.k.weight", shape = [4, 4], offset = 32
// CHECK:      graph.parameter @"attn.q.bias+k.bias" : tensor<12xf32>
// CHECK-NOT:  graph.parameter
graph.parameter @attn.q.weight : tensor<8x4xf32> ["heads", "hidden"] [#graph.segment<name = "attn.q.weight", shape = [8, 4], mean = 0.0 : f32, deviation = 0.02 : f32>]
graph.parameter @attn.k.weight : tensor<4x4xf32> ["kv_heads", "hidden"] [#graph.segment<name = "attn.k.weight", shape = [4, 4], mean = 0.0 : f32, deviation = 0.02 : f32>]
graph.parameter @attn.q.bias : tensor<8xf32> ["heads"] [#graph.segment<name = "attn.q.bias", shape = [8], mean = 0.0 : f32, deviation = 0.02 : f32>]
graph.parameter @attn.k.bias : tensor<4xf32> ["kv_heads"] [#graph.segment<name = "attn.k.bias", shape = [4], mean = 0.0 : f32, deviation = 0.02 : f32>]

// CHECK:     %[[BOTH:.*]] = graph.matmul %{{.*}}, %{{.*}} bias {{.*}} -> tensor<2x12xf32>
// CHECK:     %[[PARTS:.*]]:2 = graph.split %[[BOTH]] along 1 {{.*}} -> tensor<2x8xf32>, tensor<2x4xf32>
// CHECK-NOT: graph.matmul
// CHECK:     return %[[PARTS]]#0, %[[PARTS]]#1
func.func @train(%x: tensor<2x4xf32>) -> (tensor<2x8xf32>, tensor<2x4xf32>) {
  %wq = graph.weight @attn.q.weight : tensor<8x4xf32>
  %bq = graph.weight @attn.q.bias : tensor<8xf32>
  %q = graph.matmul %x, %wq bias %bq {transpose_rhs} : (tensor<2x4xf32>, tensor<8x4xf32>, tensor<8xf32>) -> tensor<2x8xf32>
  %wk = graph.weight @attn.k.weight : tensor<4x4xf32>
  %bk = graph.weight @attn.k.bias : tensor<4xf32>
  %k = graph.matmul %x, %wk bias %bk {transpose_rhs} : (tensor<2x4xf32>, tensor<4x4xf32>, tensor<4xf32>) -> tensor<2x4xf32>
  return %q, %k : tensor<2x8xf32>, tensor<2x4xf32>
}

// -----

graph.parameter @a : tensor<4x4xf32> ["out", "in"] [#graph.segment<name = "a", shape = [4, 4], mean = 0.0 : f32, deviation = 0.02 : f32>]
graph.parameter @b : tensor<4x4xf32> ["out", "in"] [#graph.segment<name = "b", shape = [4, 4], mean = 0.0 : f32, deviation = 0.02 : f32>]

// CHECK-LABEL:   @a_weight_with_another_use_stays_apart
// CHECK-COUNT-2: graph.matmul
func.func @a_weight_with_another_use_stays_apart(%x: tensor<4x4xf32>) -> (tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>) {
  %a = graph.weight @a : tensor<4x4xf32>
  %b = graph.weight @b : tensor<4x4xf32>
  %0 = graph.matmul %x, %a {transpose_rhs} : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %1 = graph.matmul %x, %b {transpose_rhs} : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return %0, %1, %b : tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>
}

// -----

dist.mesh ["pp", "tp"] [1, 2] {layout = {heads = ["tp"]}}
graph.parameter @qk : tensor<8x4xf32> ["heads", "hidden"] [#graph.segment<name = "qk", shape = [8, 4], mean = 0.0 : f32, deviation = 0.02 : f32>]
graph.parameter @z : tensor<4x4xf32> ["heads", "hidden"] [#graph.segment<name = "z", shape = [4, 4], mean = 0.0 : f32, deviation = 0.02 : f32>]

// CHECK-LABEL:   @a_weight_whose_parts_ranks_share_stays_apart
// CHECK-COUNT-2: graph.matmul
func.func @a_weight_whose_parts_ranks_share_stays_apart(%x: tensor<4x4xf32>) -> (tensor<4x4xf32>, tensor<4x4xf32>) {
  %qk = graph.weight @qk : tensor<8x4xf32>
  %z = graph.weight @z : tensor<4x4xf32>
  %0 = graph.matmul %x, %qk {transpose_rhs} : (tensor<4x4xf32>, tensor<8x4xf32>) -> tensor<4x8xf32>
  %1:2 = graph.split %0 along 1 : tensor<4x8xf32> -> tensor<4x4xf32>, tensor<4x4xf32>
  %2 = graph.matmul %x, %z {transpose_rhs} : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return %1#0, %2 : tensor<4x4xf32>, tensor<4x4xf32>
}
