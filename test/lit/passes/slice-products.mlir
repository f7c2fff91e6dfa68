// RUN: lfc-opt %s --slice-products=slices=2 | FileCheck %s

// CHECK-LABEL: @then_summed
// CHECK:      graph.matmul {{.*}} -> tensor<4x2xf32>
// CHECK-NEXT: %[[LEFT:.*]] = dist.collective reduce_scatter
// CHECK-NEXT: graph.matmul
// CHECK-NEXT: %[[RIGHT:.*]] = dist.collective reduce_scatter
// CHECK-NEXT: graph.concat %[[LEFT]], %[[RIGHT]] along 1
func.func @then_summed(%x: tensor<4x4xf32>, %w: tensor<4x4xf32>) -> tensor<2x4xf32> {
  %y = graph.matmul %x, %w : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %sum = dist.collective reduce_scatter on #dist.channel<"activations" over ["tp"] of 2> %y : tensor<4x4xf32> -> tensor<2x4xf32>
  return %sum : tensor<2x4xf32>
}

// CHECK-LABEL: @first_gathered
// CHECK:      %[[LEFT:.*]] = dist.collective all_gather {{.*}} -> tensor<4x2xf32>
// CHECK-NEXT: %[[RIGHT:.*]] = dist.collective all_gather
// CHECK-NEXT: %[[TERM:.*]] = graph.matmul %[[LEFT]],
// CHECK-NEXT: graph.matmul %[[RIGHT]], {{.*}} init %[[TERM]]
func.func @first_gathered(%own: tensor<2x4xf32>, %w: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %x = dist.collective all_gather on #dist.channel<"activations" over ["tp"] of 2> %own : tensor<2x4xf32> -> tensor<4x4xf32>
  %y = graph.matmul %x, %w : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return %y : tensor<4x4xf32>
}
