// RUN: lfc-opt %s --freeze-model --apply-lora='rank=2 alpha=6 targets=qk' | FileCheck %s
// RUN: lfc-opt %s --freeze-model --apply-lora='rank=2' --differentiate | FileCheck %s --check-prefix=GRAD --implicit-check-not=graph.accumulate
// RUN: not lfc-opt %s --freeze-model --apply-lora='targets=k' 2>&1 | FileCheck %s --check-prefix=TYPO

// The base is stored as [in, out], and the adapters as PEFT has them.
// CHECK: graph.parameter @attn.qk.lora_A.weight : tensor<2x4xf32> ["rank", "hidden"]
// CHECK: graph.parameter @attn.qk.lora_B.weight : tensor<6x2xf32> ["heads", "rank"] {{.*}} deviation = 0.0
graph.parameter @attn.qk.weight : tensor<4x6xf32> ["hidden", "heads"] [#graph.segment<name = "attn.qk.weight", shape = [4, 6], mean = 0.0 : f32, deviation = 0.02 : f32>]

// CHECK:      func.func @train(%[[X:.*]]:
// CHECK:      graph.matmul %[[X]], {{.*}} -> tensor<1x5x2xf32>
// CHECK-NEXT: dense<3.000000e+00>
// CHECK:      %[[BASE:.*]]:2 = graph.split
// CHECK-NEXT: %[[CHANGE:.*]]:2 = graph.split
// CHECK-NEXT: %[[Q:.*]] = arith.addf %[[BASE]]#0, %[[CHANGE]]#0
// CHECK-NEXT: %[[K:.*]] = arith.addf %[[BASE]]#1, %[[CHANGE]]#1
// CHECK-NEXT: arith.mulf %[[Q]], %[[K]]

// GRAD: graph.accumulate @attn.qk.lora_B.weight
// GRAD: graph.accumulate @attn.qk.lora_A.weight

// TYPO: lora.targets has k, {{.*}} some of qk
func.func @train(%x: tensor<1x5x4xf32>) {
  %w = graph.weight @attn.qk.weight : tensor<4x6xf32>
  %y = graph.matmul %x, %w : (tensor<1x5x4xf32>, tensor<4x6xf32>) -> tensor<1x5x6xf32>
  %q, %k = graph.split %y along 2 : tensor<1x5x6xf32> -> tensor<1x5x3xf32>, tensor<1x5x3xf32>
  %both = arith.mulf %q, %k : tensor<1x5x3xf32>
  %loss = graph.reduce sum %both [0, 1, 2] : tensor<1x5x3xf32> -> tensor<f32>
  graph.minimize %loss : tensor<f32>
  return
}
