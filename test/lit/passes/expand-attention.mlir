// RUN: lfc-opt %s --split-input-file --expand-attention | FileCheck %s

// Keys go to the neighbour and to the next window before any block is computed. No block has an
// origin, so a library can take them all.
// CHECK-LABEL:   @double_ring
// CHECK:         %[[OWN:.*]] = graph.concat {{.*}} along 0
// CHECK:         permute on #dist.channel<"keys" {{.*}} %[[OWN]] {sources = array<i64: 1, 0, 3, 2>}
// CHECK-NEXT:    %[[FAR:.*]] = dist.collective permute on #dist.channel<"keys between windows" {{.*}} %[[OWN]] {sources = array<i64: 2, 3, 0, 1>}
// CHECK-COUNT-5: graph.attention %{{[^ ]*}}, %{{[^ ]*}}, %{{[^ ]*}} <{{.*}} : (tensor<1x4x2x4xf32>
// CHECK:         permute on #dist.channel<"keys" {{.*}} %[[FAR]]
// CHECK-COUNT-4: graph.attention %{{[^ ]*}}, %{{[^ ]*}}, %{{[^ ]*}} <{{.*}} causal = false>
// CHECK-NOT:     graph.attention
dist.mesh ["pp", "cp"] [1, 4] {ring = ["cp"], ring_window = 2}
func.func @double_ring(%q: tensor<1x8x2x4xf32>) -> tensor<1x8x2x4xf32> {
  %out, %lse = graph.attention %q, %q, %q <scale = 1.0 : f32> {dist.block_of = #dist.sharding<[[], ["cp"], [], []]>} : (tensor<1x8x2x4xf32>, tensor<1x8x2x4xf32>, tensor<1x8x2x4xf32>) -> (tensor<1x8x2x4xf32>, tensor<1x2x8xf32>)
  return %out : tensor<1x8x2x4xf32>
}

// -----

// Rank 0's late piece begins at 12 and its early one at 0; rank 1's at 8 and 4.
// CHECK-LABEL: @window
// CHECK: graph.table dense<[0, 0, 12, 0, 0, 0, 8, 4]>
// CHECK: graph.attention {{.*}} origin {{.*}} window = 6, whole_heads = 2, whole_length = 16>
dist.mesh ["pp", "cp"] [1, 2] {ring = ["cp"]}
func.func @window(%q: tensor<1x8x2x4xf32>) -> tensor<1x8x2x4xf32> {
  %out, %lse = graph.attention %q, %q, %q <scale = 1.0 : f32, window = 6> {dist.block_of = #dist.sharding<[[], ["cp"], [], []]>} : (tensor<1x8x2x4xf32>, tensor<1x8x2x4xf32>, tensor<1x8x2x4xf32>) -> (tensor<1x8x2x4xf32>, tensor<1x2x8xf32>)
  return %out : tensor<1x8x2x4xf32>
}

// -----

// CHECK-LABEL: @dropout
// CHECK: graph.attention {{.*}} origin {{.*}} whole_heads = 4, whole_length = 8>
dist.mesh ["pp", "tp"] [1, 2]
func.func @dropout(%q: tensor<1x8x2x4xf32>, %state: tensor<8xi32>) -> tensor<1x8x2x4xf32> {
  %out, %lse = graph.attention %q, %q, %q random %state <scale = 1.0 : f32, dropout = 0.5 : f32> {dist.block_of = #dist.sharding<[[], [], ["tp"], []]>} : (tensor<1x8x2x4xf32>, tensor<1x8x2x4xf32>, tensor<1x8x2x4xf32>, tensor<8xi32>) -> (tensor<1x8x2x4xf32>, tensor<1x2x8xf32>)
  return %out : tensor<1x8x2x4xf32>
}

// -----

// A block off the diagonal may hold the start of a query's chunk, so it is placed and masked.
// CHECK-LABEL:   @chunks
// CHECK-COUNT-5: graph.attention {{.*}} origin {{.*}} <scale = 1.000000e+00 : f32, whole_heads = 2, whole_length = 16, chunk = 6>
dist.mesh ["pp", "cp"] [1, 2] {ring = ["cp"]}
func.func @chunks(%q: tensor<1x8x2x4xf32>) -> tensor<1x8x2x4xf32> {
  %out, %lse = graph.attention %q, %q, %q <scale = 1.0 : f32, chunk = 6> {dist.block_of = #dist.sharding<[[], ["cp"], [], []]>} : (tensor<1x8x2x4xf32>, tensor<1x8x2x4xf32>, tensor<1x8x2x4xf32>) -> (tensor<1x8x2x4xf32>, tensor<1x2x8xf32>)
  return %out : tensor<1x8x2x4xf32>
}

// -----

// Sinks are merged in afterwards, and the gradient gets the merged output and lse.
// CHECK-LABEL: @sinks
// CHECK:       %[[OUT:.*]], %{{.*}} = graph.attention %arg0, %arg0, %arg0 spans %arg1 <{{.*}} shares_lse = true>
// CHECK:       graph.broadcast %arg2 [1]
// CHECK:       %[[SCALED:.*]] = arith.mulf %[[OUT]],
// CHECK:       math.log
// CHECK-NEXT:  %[[LSE:.*]] = arith.addf
// CHECK-NEXT:  graph.attention_grad %arg0, %arg0, %arg0, %[[SCALED]], %[[LSE]], {{.*}} shares_lse = true>
!x = tensor<1x8x2x4xf32>
dist.mesh ["pp"] [1]
func.func @sinks(%q: !x, %spans: tensor<1x8x2xi32>, %sinks: tensor<2xf32>) -> !x {
  %out, %lse = graph.attention %q, %q, %q spans %spans sinks %sinks <scale = 1.0 : f32> : (!x, !x, !x, tensor<1x8x2xi32>, tensor<2xf32>) -> (!x, tensor<1x2x8xf32>)
  %dq, %dk, %dv = graph.attention_grad %q, %q, %q, %out, %lse, %q spans %spans <scale = 1.0 : f32> : (!x, !x, !x, !x, tensor<1x2x8xf32>, !x, tensor<1x8x2xi32>) -> (!x, !x, !x)
  return %dq : !x
}
