// RUN: lfc-opt %s --differentiate --split-input-file --verify-diagnostics | FileCheck %s

graph.parameter @w : tensor<4x4xf32> ["in", "out"] [#graph.segment<name = "w", shape = [4, 4], mean = 0.0 : f32, deviation = 0.02 : f32>]
graph.parameter @b : tensor<4xf32> ["out"] [#graph.segment<name = "b", shape = [4], mean = 0.0 : f32, deviation = 0.02 : f32>]

// Each use of the weight accumulates on its own, in f32. The input depends on no weight, so it
// gets no gradient.
// CHECK-LABEL: func.func @two_uses
// CHECK-SAME:  (%[[X:.*]]: tensor
// CHECK:       %[[W:.*]] = graph.weight @w
// CHECK:       %[[H:.*]] = graph.matmul %[[X]], %[[W]]
// CHECK:       %[[DH:.*]] = graph.matmul %[[DY:.*]], %[[W]] {graph.layer = 1 : i64, graph.phase = "input_gradient", transpose_rhs}
// CHECK:       graph.accumulate @b
// CHECK-NEXT:  %[[SECOND:.*]] = graph.matmul %[[H]], %[[DY]] {graph.layer = 1 : i64, graph.phase = "weight_gradient", transpose_lhs} {{.*}} -> tensor<4x4xf32>
// CHECK-NEXT:  graph.accumulate @w, %[[SECOND]]
// CHECK-NEXT:  %[[FIRST:.*]] = graph.matmul %[[X]], %[[DH]] {graph.layer = 0 : i64, graph.phase = "weight_gradient", transpose_lhs}
// CHECK-NEXT:  graph.accumulate @w, %[[FIRST]]
// CHECK-NEXT:  return
func.func @two_uses(%x: tensor<2x4xbf16>) {
  %w = graph.weight @w : tensor<4x4xbf16>
  %b = graph.weight @b : tensor<4xbf16>
  %h = graph.matmul %x, %w bias %b {graph.layer = 0} : (tensor<2x4xbf16>, tensor<4x4xbf16>, tensor<4xbf16>) -> tensor<2x4xbf16>
  %y = graph.matmul %h, %w {graph.layer = 1} : (tensor<2x4xbf16>, tensor<4x4xbf16>) -> tensor<2x4xbf16>
  %wide = arith.extf %y : tensor<2x4xbf16> to tensor<2x4xf32>
  %loss = graph.reduce sum %wide [0, 1] : tensor<2x4xf32> -> tensor<f32>
  graph.minimize %loss : tensor<f32>
  return
}

// CHECK-LABEL: func.func @unused_part
// CHECK:       %[[ZEROS:.*]] = arith.constant {{.*}} dense<0.000000e+00> : tensor<3xf32>
// CHECK-NEXT:  %[[WHOLE:.*]] = graph.concat %{{.*}}, %[[ZEROS]] along 0
// CHECK-NEXT:  graph.accumulate @b, %[[WHOLE]]
func.func @unused_part() {
  %b = graph.weight @b : tensor<4xf32>
  %parts:2 = graph.split %b along 0 : tensor<4xf32> -> tensor<1xf32>, tensor<3xf32>
  %loss = graph.reshape %parts#0 : tensor<1xf32> -> tensor<f32>
  graph.minimize %loss : tensor<f32>
  return
}

// -----

graph.parameter @b : tensor<4xf32> ["out"] [#graph.segment<name = "b", shape = [4], mean = 0.0 : f32, deviation = 0.02 : f32>]

func.func @no_rule() {
  %b = graph.weight @b : tensor<4xf32>
  %matrix = graph.reshape %b : tensor<4xf32> -> tensor<2x2xf32>
  // expected-error @+1 {{'graph.orthogonalize' op cannot be part of a model, since it does not implement DerivativeOpInterface}}
  %direction = graph.orthogonalize %matrix : tensor<2x2xf32>
  %loss = graph.reduce sum %direction [0, 1] : tensor<2x2xf32> -> tensor<f32>
  graph.minimize %loss : tensor<f32>
  return
}
