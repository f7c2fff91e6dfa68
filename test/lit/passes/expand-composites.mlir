// RUN: lfc-opt %s --expand-composites | FileCheck %s --implicit-check-not=graph.convolution --implicit-check-not=graph.prefix_sum

// Ops of any kind are expanded, even where one reads another.
// CHECK-LABEL: func.func @chain
// CHECK:       arith.mulf
// CHECK:       %[[SUMS:.*]] = graph.concat
// CHECK:       graph.report "y"
func.func @chain(%x: tensor<2x4x8xf32>, %w: tensor<8x1x2xf32>) {
  %c = graph.convolution %x, %w : (tensor<2x4x8xf32>, tensor<8x1x2xf32>) -> tensor<2x4x8xf32>
  %y = graph.prefix_sum %c along 1 : tensor<2x4x8xf32>
  graph.report "y", %y : tensor<2x4x8xf32>
  return
}

// Only the indexer's scores have a column for each of the 64 keys. Attention has one for each of 8.
// CHECK-LABEL: func.func @sparse
// CHECK:       graph.batch_matmul {{.*}} -> tensor<1x192x64xf32>
// CHECK:       graph.embedding {{.*}} -> tensor<64x8x36xf32>
// CHECK:       graph.batch_matmul {{.*}} -> tensor<64x2x8xf32>
// CHECK-NOT:   x64xf32>
// CHECK:       return
func.func @sparse(%iq: tensor<1x64x3x16xf32>, %ik: tensor<1x64x16xf32>, %w: tensor<1x64x3xf32>, %places: tensor<1x64xi32>,
                  %q: tensor<1x64x2x16xf32>, %latent: tensor<1x64x36xf32>, %up: tensor<40x32xf32>) -> tensor<1x64x2x8xf32> {
  %chosen = graph.choose_keys %iq, %ik, %w at %places
      : (tensor<1x64x3x16xf32>, tensor<1x64x16xf32>, tensor<1x64x3xf32>, tensor<1x64xi32>) -> tensor<1x64x8xi32>
  %y = graph.sparse_attention %q, %latent, %up over %chosen {scale = 0.25 : f32}
      : (tensor<1x64x2x16xf32>, tensor<1x64x36xf32>, tensor<40x32xf32>, tensor<1x64x8xi32>) -> tensor<1x64x2x8xf32>
  return %y : tensor<1x64x2x8xf32>
}

// 62 tokens have at most 16 runs, each of which pools 8 tokens. The indexer scores those alone.
// CHECK-LABEL: func.func @compressed
// CHECK:       graph.embedding {{.*}} -> tensor<1x16x8x6xf32>
// CHECK:       graph.batch_matmul {{.*}} -> tensor<1x186x16xf32>
func.func @compressed(%x: tensor<1x62x12xf32>, %q: tensor<1x62x3x6xf32>, %w: tensor<1x62x3xf32>,
                      %places: tensor<1x62xi32>) -> tensor<1x62x5xi32> {
  %keys = graph.compress %x, %x at %places {stride = 4}
      : (tensor<1x62x12xf32>, tensor<1x62x12xf32>, tensor<1x62xi32>) -> tensor<1x62x6xf32>
  %chosen = graph.choose_keys %q, %keys, %w at %places {stride = 4}
      : (tensor<1x62x3x6xf32>, tensor<1x62x6xf32>, tensor<1x62x3xf32>, tensor<1x62xi32>) -> tensor<1x62x5xi32>
  return %chosen : tensor<1x62x5xi32>
}

// CHECK-LABEL:   func.func @blocks
// CHECK-COUNT-4: graph.matmul {{.*}} -> tensor<1x8x12xf32>
func.func @blocks(%x: tensor<1x8x64xf32>, %w: tensor<48x16xf32>) -> tensor<1x8x48xf32> {
  %y = graph.block_matmul %x, %w : (tensor<1x8x64xf32>, tensor<48x16xf32>) -> tensor<1x8x48xf32>
  return %y : tensor<1x8x48xf32>
}
