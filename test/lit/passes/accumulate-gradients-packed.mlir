// RUN: lfc-opt %s --cut-stages=micro-batches=2 --group-parameters=packs --accumulate-gradients | FileCheck %s

graph.parameter @linear : tensor<8x4xf32> ["out", "in"] [#graph.segment<name = "linear", shape = [8, 4], mean = 0.0 : f32, deviation = 0.02 : f32>]
graph.parameter @tied : tensor<8x4xf32> ["vocabulary", "hidden"] [#graph.segment<name = "tied", shape = [8, 4], mean = 0.0 : f32, deviation = 0.02 : f32>]

// A single matmul adds to the bf16 gradient itself. Several terms are summed in f32, and rounded once.
// CHECK-LABEL: func.func @train.next
// CHECK:       %[[OLD:.*]] = graph.read @decayed.gradients[0] : tensor<8x4xbf16>
// CHECK-NEXT:  %[[SUM:.*]] = graph.matmul {{.*}} init %[[OLD]] {{.*}} -> tensor<8x4xbf16>
// CHECK-NEXT:  graph.write @decayed.gradients[0], %[[SUM]]
// CHECK-NEXT:  %[[FIRST:.*]] = graph.matmul {{.*}} -> tensor<8x4xf32>
// CHECK-NEXT:  %[[BOTH:.*]] = graph.matmul {{.*}} init %[[FIRST]] {{.*}} -> tensor<8x4xf32>
// CHECK-NEXT:  %[[OLD:.*]] = graph.read @decayed.gradients[128]
// CHECK-NEXT:  %[[WIDE:.*]] = arith.extf %[[OLD]]
// CHECK-NEXT:  %[[SUM:.*]] = arith.addf %[[WIDE]], %[[BOTH]]
// CHECK-NEXT:  %[[ROUNDED:.*]] = arith.truncf %[[SUM]]
// CHECK-NEXT:  graph.write @decayed.gradients[128], %[[ROUNDED]]
func.func @train(%g: tensor<2x8xbf16>, %x: tensor<2x4xbf16>) {
  %linear = graph.weight @linear : tensor<8x4xbf16>
  %tied = graph.weight @tied : tensor<8x4xbf16>
  %0 = graph.matmul %g, %x {transpose_lhs} : (tensor<2x8xbf16>, tensor<2x4xbf16>) -> tensor<8x4xf32>
  graph.accumulate @linear, %0 : tensor<8x4xf32>
  %1 = graph.matmul %g, %x {transpose_lhs} : (tensor<2x8xbf16>, tensor<2x4xbf16>) -> tensor<8x4xf32>
  graph.accumulate @tied, %1 : tensor<8x4xf32>
  %2 = graph.matmul %g, %x {transpose_lhs} : (tensor<2x8xbf16>, tensor<2x4xbf16>) -> tensor<8x4xf32>
  graph.accumulate @tied, %2 : tensor<8x4xf32>
  return
}
