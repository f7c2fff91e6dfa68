// RUN: lfc-opt %s --cut-stages=micro-batches=3 --group-parameters --accumulate-gradients | FileCheck %s
// RUN: not lfc-opt %s --accumulate-gradients 2>&1 | FileCheck %s --check-prefix=UNGROUPED

// UNGROUPED: has no group; run group-parameters first

graph.parameter @tied : tensor<8x4xf32> ["vocabulary", "hidden"] [#graph.segment<name = "tied", shape = [8, 4], mean = 0.0 : f32, deviation = 0.02 : f32>]

// CHECK-LABEL: func.func @train.first
// CHECK-NOT:   graph.read
// CHECK:       %[[HEAD:.*]] = graph.matmul %{{[^ ]*}}, %{{[^ ]*}} {transpose_lhs}
// CHECK-NEXT:  %[[BOTH:.*]] = graph.scatter_add %[[HEAD]][
// CHECK-NEXT:  graph.write @decayed.gradients[0], %[[BOTH]]
// CHECK-NEXT:  graph.write @loss[0], %arg3

// CHECK-LABEL: func.func @train.next
// CHECK:       %[[OLD:.*]] = graph.read @decayed.gradients[0]
// CHECK-NEXT:  %[[HEAD:.*]] = graph.matmul {{.*}} init %[[OLD]]
// CHECK-NEXT:  %[[BOTH:.*]] = graph.scatter_add %[[HEAD]][
// CHECK-NEXT:  graph.write @decayed.gradients[0], %[[BOTH]]
// CHECK-NEXT:  %[[LOSS:.*]] = graph.read @loss[0]
// CHECK-NEXT:  %[[SUM:.*]] = arith.addf %[[LOSS]], %arg3
// CHECK-NEXT:  graph.write @loss[0], %[[SUM]]

// CHECK:      exec.entry "train" on 0
// CHECK-NEXT: run @train.first[0]
// CHECK-NEXT: run @train.next[1]
// CHECK-NEXT: run @train.next[2]
func.func @train(%logits: tensor<2x8xf32>, %rows: tensor<2x4xf32>, %ids: tensor<2xi32>, %loss: tensor<f32>) {
  %head = graph.matmul %logits, %rows {transpose_lhs} : (tensor<2x8xf32>, tensor<2x4xf32>) -> tensor<8x4xf32>
  graph.accumulate @tied, %head : tensor<8x4xf32>
  %zeros = arith.constant dense<0.0> : tensor<8x4xf32>
  %looked_up = graph.scatter_add %zeros[%ids], %rows : (tensor<8x4xf32>, tensor<2xi32>, tensor<2x4xf32>) -> tensor<8x4xf32>
  graph.accumulate @tied, %looked_up : tensor<8x4xf32>
  graph.report "loss", %loss : tensor<f32>
  return
}
