// RUN: lfc-opt %s --advance-weight-gradients | FileCheck %s

// CHECK:      all_gather
// CHECK-NEXT: graph.matmul {{.*}}input_gradient
// CHECK-NEXT: reduce_scatter
// CHECK-NEXT: graph.matmul {{.*}}weight_gradient
// CHECK-NEXT: math.exp
func.func @train(%g: tensor<4x4xf32>, %w: tensor<4x4xf32>, %own: tensor<2x4xf32>) {
  %dx = graph.matmul %g, %w {graph.phase = "input_gradient"} : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %sum = dist.collective reduce_scatter on #dist.channel<"activations" over ["tp"] of 2> %dx : tensor<4x4xf32> -> tensor<2x4xf32>
  %next = math.exp %sum : tensor<2x4xf32>
  %x = dist.collective all_gather on #dist.channel<"activations" over ["tp"] of 2> %own : tensor<2x4xf32> -> tensor<4x4xf32>
  %dw = graph.matmul %g, %x {graph.phase = "weight_gradient", transpose_lhs} : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return
}
