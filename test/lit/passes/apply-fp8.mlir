// RUN: lfc-opt %s --apply-fp8="scaling=block tensors blocks" | FileCheck %s
// RUN: lfc-opt %s --apply-fp8="scaling=tensor tensors" | FileCheck %s --check-prefix=TENSOR
// RUN: lfc-opt %s --apply-fp8=scaling=block | FileCheck %s --check-prefix=ROUNDED --implicit-check-not=f8E4M3FN

// CHECK: exec.fallbacks = ["matmuls with a size of 24 on a rank stay in bf16
// ROUNDED: exec.fallbacks = ["the target has no FP8 matmuls, so
!x = tensor<2x16x256xbf16>
!y = tensor<2x16x384xbf16>
!w = tensor<384x256xbf16>

// CHECK-LABEL: @linear
// CHECK-SAME: (%[[X:.*]]: tensor<2x16x256xbf16>, %[[W:.*]]: tensor<384x256xbf16>, %[[G:.*]]: tensor
// CHECK-NEXT: graph.quantize %[[X]] by lines {{.*}} -> (tensor<2x16x256xf8E4M3FN>, tensor<2x32xf32>)
// CHECK-NEXT: graph.quantize %[[W]] by squares {{.*}} -> (tensor<384x256xf8E4M3FN>, tensor<3x4xf32>)
// CHECK-NEXT: graph.matmul {{.*}} by squares
// Both forms of the gradient are made together, and the input's second where it is needed.
// CHECK-NEXT: graph.quantize %[[G]] by lines {{.*}} -> (tensor<2x16x384xf8E4M3FN>, tensor<3x32xf32>)
// CHECK-NEXT: graph.quantize %[[G]] by lines {{.*}} -> (tensor<384x32xf8E4M3FN>, tensor<1x384xf32>)
// CHECK-NEXT: graph.quantize %[[W]] by squares {{.*}} -> (tensor<256x384xf8E4M3FN>, tensor<2x4xf32>)
// CHECK-NEXT: graph.matmul {{.*}} by squares
// CHECK-NEXT: graph.quantize %[[X]] by lines {{.*}} -> (tensor<256x32xf8E4M3FN>, tensor<1x256xf32>)
// CHECK-NEXT: graph.matmul {{.*}} by lines
// TENSOR-LABEL: @linear
// TENSOR:      graph.reduce max
// TENSOR:      graph.quantize {{.*}} by tensor
// TENSOR:      graph.matmul {{.*}} tensor<f32>, tensor<f32>) -> tensor<2x16x384xbf16>
// ROUNDED-LABEL: @linear
// ROUNDED:      graph.reduce max {{.*}} tensor<32x2x128xf32> -> tensor<32x2xf32>
// ROUNDED:      graph.reduce max {{.*}} tensor<3x128x2x128xf32> -> tensor<3x2xf32>
func.func @linear(%x: !x, %w: !w, %g: !y) -> (!y, !x, tensor<384x256xf32>) {
  %y = graph.matmul %x, %w {transpose_rhs, graph.layer = 0} : (!x, !w) -> !y
  %dx = graph.matmul %g, %w {graph.layer = 0, graph.phase = "input_gradient"} : (!y, !w) -> !x
  %dw = graph.matmul %g, %x {transpose_lhs, graph.layer = 0, graph.phase = "weight_gradient"}
      : (!y, !x) -> tensor<384x256xf32>
  return %y, %dx, %dw : !y, !x, tensor<384x256xf32>
}

// CHECK-LABEL: @head_and_odd_size
// CHECK-NOT: graph.quantize
// CHECK: return
func.func @head_and_odd_size(%x: !x, %w: !w, %v: tensor<24x256xbf16>) -> (!y, tensor<2x16x24xbf16>) {
  %y = graph.matmul %x, %w {transpose_rhs} : (!x, !w) -> !y
  %z = graph.matmul %x, %v {transpose_rhs, graph.layer = 0}
      : (!x, tensor<24x256xbf16>) -> tensor<2x16x24xbf16>
  return %y, %z : !y, tensor<2x16x24xbf16>
}

// CHECK-LABEL: @experts
// CHECK-NEXT: graph.quantize {{.*}} -> (tensor<50x256xf8E4M3FN>, tensor<50x2xf32>)
// CHECK-NEXT: graph.quantize {{.*}} -> (tensor<4x128x256xf8E4M3FN>, tensor<4x1x2xf32>)
// CHECK-NEXT: graph.grouped_matmul {{.*}} scales {{.*}} transpose_rhs
func.func @experts(%x: tensor<50x256xbf16>, %w: tensor<4x256x128xbf16>, %at: tensor<5xi32>)
    -> tensor<50x128xbf16> {
  %y = graph.grouped_matmul %x, %w, %at {graph.layer = 0}
      : (tensor<50x256xbf16>, tensor<4x256x128xbf16>, tensor<5xi32>) -> tensor<50x128xbf16>
  return %y : tensor<50x128xbf16>
}

// To find this amax apart would read two tensors again, so the FP8 lines are rescaled. What is
// recomputed has its original's scale.
// TENSOR-LABEL: @gated
// TENSOR:      %[[LINES:.*]], %[[SCALES:.*]] = graph.quantize {{.*}} by lines {{.*}}grouped
// TENSOR:      graph.reshape %[[SCALES]]
// TENSOR:      arith.extf %[[LINES]]
// TENSOR:      graph.matmul {{.*}} scales %[[SCALE:[0-9]+]],
// TENSOR-NOT:  by lines
// TENSOR:      graph.matmul {{.*}} scales %{{.*}}, %[[SCALE]] by tensor
!wide = tensor<2x16x256xf32>
func.func @gated(%gate: !x, %up: !x, %w: !w, %g: !y) -> (!y, tensor<384x256xf32>) {
  %0 = arith.extf %gate : !x to !wide
  %1 = arith.extf %up : !x to !wide
  %2 = arith.mulf %0, %1 : !wide
  %h = arith.truncf %2 : !wide to !x
  %y = graph.matmul %h, %w {transpose_rhs, graph.layer = 0} : (!x, !w) -> !y
  %3 = arith.mulf %0, %1 {graph.phase = "recompute"} : !wide
  %again = arith.truncf %3 {graph.phase = "recompute"} : !wide to !x
  %dw = graph.matmul %g, %again {transpose_lhs, graph.layer = 0, graph.phase = "weight_gradient"}
      : (!y, !x) -> tensor<384x256xf32>
  return %y, %dw : !y, tensor<384x256xf32>
}
