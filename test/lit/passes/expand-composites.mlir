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
