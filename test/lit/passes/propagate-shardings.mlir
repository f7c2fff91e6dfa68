// RUN: lfc-opt %s --differentiate --propagate-shardings --verify-shardings | FileCheck %s

dist.mesh ["pp", "dp", "tp"] [1, 2, 2] {scatters, layout = {batch = ["dp"], sequence = ["tp"], intermediate = ["tp"]}}

// The table sees half of the sequence on each tensor rank, and the matrices all of it.
// CHECK: @table {{.*}} {summed = ["dp", "tp"]}
// CHECK: @up {{.*}} {summed = ["dp"]}
// CHECK: @down {{.*}} {summed = ["dp"]}
graph.parameter @table : tensor<9x4xf32> ["entries", "hidden"] [#graph.segment<name = "table", shape = [9, 4], mean = 0.0 : f32, deviation = 0.02 : f32>]
graph.parameter @up : tensor<8x4xf32> ["intermediate", "hidden"] [#graph.segment<name = "up", shape = [8, 4], mean = 0.0 : f32, deviation = 0.02 : f32>]
graph.parameter @down : tensor<4x8xf32> ["hidden", "intermediate"] [#graph.segment<name = "down", shape = [4, 8], mean = 0.0 : f32, deviation = 0.02 : f32>]
graph.parameter @bias : tensor<4xf32> ["hidden"] [#graph.segment<name = "bias", shape = [4], mean = 0.0 : f32, deviation = 0.02 : f32>]

// CHECK:      %[[X:.*]] = graph.boundary
// CHECK:      %[[ALL:.*]] = dist.reshard %[[X]] {dist.shardings = [#dist.sharding<{{\[\[}}"dp"], [], []]>]}
// CHECK-NEXT: %[[Y:.*]] = graph.matmul %[[ALL]], {{.*}}sharding<{{\[\[}}"dp"], [], ["tp"]]>
// A bias must be added on one of the ranks alone.
// CHECK:      %[[ONCE:.*]] = dist.reshard {{.*}}sharding<{{\[\[}}]] unreduced ["tp"]>
// CHECK-NEXT: %[[Z:.*]] = graph.matmul %[[Y]], {{.*}} bias %[[ONCE]] {{.*}}sharding<{{\[\[}}"dp"], [], []] unreduced ["tp"]>
// CHECK-NEXT: dist.reshard %[[Z]] {{.*}}sharding<{{\[\[}}"dp"], ["tp"], []]>
// The loss stays a sum over all ranks.
// CHECK:      %[[LOSS:.*]] = graph.reduce sum {{.*}}sharding<[] unreduced ["dp", "tp"]>
// CHECK-NEXT: graph.report "loss", %[[LOSS]]
func.func @train() {
  %ids = graph.input "tokens" {axes = ["batch", "sequence"]} : tensor<2x6xi32>
  %table = graph.weight @table : tensor<9x4xf32>
  %rows = graph.embedding %table[%ids] : (tensor<9x4xf32>, tensor<2x6xi32>) -> tensor<2x6x4xf32>
  %x = graph.boundary %rows ["batch", "sequence", "hidden"] : tensor<2x6x4xf32>
  %up = graph.weight @up : tensor<8x4xf32>
  %y = graph.matmul %x, %up {transpose_rhs} : (tensor<2x6x4xf32>, tensor<8x4xf32>) -> tensor<2x6x8xf32>
  %down = graph.weight @down : tensor<4x8xf32>
  %bias = graph.weight @bias : tensor<4xf32>
  %z = graph.matmul %y, %down bias %bias {transpose_rhs} : (tensor<2x6x8xf32>, tensor<4x8xf32>, tensor<4xf32>) -> tensor<2x6x4xf32>
  %square = arith.mulf %z, %z : tensor<2x6x4xf32>
  %loss = graph.reduce sum %square [0, 1, 2] : tensor<2x6x4xf32> -> tensor<f32>
  graph.report "loss", %loss : tensor<f32>
  graph.minimize %loss : tensor<f32>
  return
}
