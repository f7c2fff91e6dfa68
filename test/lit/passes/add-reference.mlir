// RUN: lfc-opt %s --freeze-model --apply-lora='rank=2 targets=w' --apply-optimizer-rules --add-reference | FileCheck %s --implicit-check-not=graph.reference

// Only what trains is copied.
// CHECK-NOT: @"reference/w.weight"
// CHECK:     graph.parameter @"reference/w.lora_A.weight" {{.*}} color = "reference"
// CHECK:     graph.parameter @"reference/w.lora_B.weight"
// CHECK-NOT: @"reference/w.weight"
graph.parameter @w.weight : tensor<4x4xf32> ["out", "in"] [#graph.segment<name = "w.weight", shape = [4, 4], mean = 0.0 : f32, deviation = 1.0 : f32>]

// CHECK-LABEL: func.func @train
// CHECK:       graph.weight @"reference/w.lora_B.weight"
// CHECK:       %[[BEFORE:.*]] = arith.addf
// CHECK:       graph.weight @w.lora_B.weight
// CHECK:       %[[NOW:.*]] = arith.addf
// CHECK-NEXT:  arith.subf %[[BEFORE]], %[[NOW]]
func.func @train(%x: tensor<1x3x4xf32>) {
  %w = graph.weight @w.weight : tensor<4x4xf32>
  %y = graph.matmul %x, %w {transpose_rhs} : (tensor<1x3x4xf32>, tensor<4x4xf32>) -> tensor<1x3x4xf32>
  %before = graph.reference %y : tensor<1x3x4xf32>
  %behind = arith.subf %before, %y : tensor<1x3x4xf32>
  %loss = graph.reduce sum %behind [0, 1, 2] : tensor<1x3x4xf32> -> tensor<f32>
  graph.minimize %loss : tensor<f32>
  return
}
