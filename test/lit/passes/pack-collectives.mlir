// RUN: lfc-opt %s --pack-collectives | FileCheck %s --implicit-check-not=graph.copy

// CHECK-LABEL: @along_the_sequence
// CHECK-NEXT:  all_gather {{.*}} {joined = 1 : i64}
func.func @along_the_sequence(%x: tensor<3x4x6xf32>) {
  %y = dist.collective all_gather on #dist.channel<"activations" over ["tp"] of 2> %x {joined = 1} : tensor<3x4x6xf32> -> tensor<3x8x6xf32>
  return
}

// One sequence needs no copy once it is joined.
// CHECK-LABEL: @heads_for_sequence
// CHECK:       graph.broadcast {{.*}} [1, 0, 2] : tensor<4x2x3xf32> -> tensor<2x4x3xf32>
// CHECK-NEXT:  graph.copy
// CHECK:       all_to_all {{.*}} tensor<24xf32> -> tensor<24xf32>
// CHECK-NEXT:  graph.reshape {{.*}} -> tensor<1x8x3xf32>
func.func @heads_for_sequence(%x: tensor<1x4x6xf32>) {
  %y = dist.collective all_to_all on #dist.channel<"activations" over ["tp"] of 2> %x {joined = 1, dealt = 2} : tensor<1x4x6xf32> -> tensor<1x8x3xf32>
  return
}
