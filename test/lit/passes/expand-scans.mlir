// RUN: lfc-opt %s --expand-scans | FileCheck %s --implicit-check-not=graph.scan

!keys = tensor<1x42x2x5xbf16>
!values = tensor<1x42x6x7xbf16>
!decays = tensor<1x42x6xf32>

// 42 tokens are 11 chunks of 4. Scores are made once for a group, and states for all of its heads
// in one matmul. The chunks are two runs of 6, between which the state is not rounded.
// CHECK-LABEL: @forward
// CHECK:       graph.concat {{.*}} -> tensor<1x44x6xf32>
// CHECK:       graph.batch_matmul {{.*}} -> tensor<22x4x4xbf16>
// CHECK:       math.exp {{.*}} tensor<11x1x2x3x4x4xf32>
// CHECK:       graph.batch_matmul {{.*}} (tensor<66x4x4xbf16>, tensor<66x4x7xbf16>)
// CHECK:       graph.batch_matmul {{.*}} -> tensor<22x21x5xbf16>
// CHECK:       graph.concat {{.*}} -> tensor<1x2x6x35xf32>
// CHECK:       graph.concat {{.*}} -> tensor<2x6x6x35xbf16>
// CHECK:       graph.batch_matmul {{.*}} -> tensor<22x4x21xbf16>
// CHECK-NOT:   graph.batch_matmul
// CHECK:       graph.split {{.*}} -> tensor<1x42x6x7xbf16>, tensor<1x2x6x7xbf16>
func.func @forward(%q: !keys, %k: !keys, %v: !values, %a: !decays) -> !values {
  %y = graph.scan %q, %k, %v, %a {chunk = 4} : (!keys, !keys, !values, !decays) -> !values
  return %y : !values
}

// One chunk has no states, and positions mask its decays.
// CHECK-LABEL:   @backward
// CHECK:         graph.broadcast {{.*}} tensor<1x1x42xi32> -> tensor<1x1x2x3x42x42xi32>
// CHECK-NOT:     x21x5x
// CHECK:         return
func.func @backward(%q: !keys, %k: !keys, %v: !values, %a: !decays, %g: !values, %at: tensor<1x42xi32>) -> (!keys, !keys, !values, !decays) {
  %d:4 = graph.scan_grad %q, %k, %v, %a, %g positions %at {chunk = 64}
      : (!keys, !keys, !values, !decays, !values, tensor<1x42xi32>) -> (!keys, !keys, !values, !decays)
  return %d#0, %d#1, %d#2, %d#3 : !keys, !keys, !values, !decays
}

// CHECK-LABEL: @one_token
// CHECK-NOT:   matmul
// CHECK:       %[[NEXT:.*]] = arith.addf {{.*}} tensor<1x6x7x5xf32>
// CHECK-NOT:   matmul
// CHECK:       return %{{.*}}, %[[NEXT]]
func.func @one_token(%k: tensor<1x1x2x5xf32>, %v: tensor<1x1x6x7xf32>, %a: tensor<1x1x6xf32>, %state: tensor<1x6x7x5xf32>) -> (tensor<1x1x6x7xf32>, tensor<1x6x7x5xf32>) {
  %y, %next = graph.scan %k, %k, %v, %a from %state {chunk = 1}
      : (tensor<1x1x2x5xf32>, tensor<1x1x2x5xf32>, tensor<1x1x6x7xf32>, tensor<1x1x6xf32>, tensor<1x6x7x5xf32>) -> (tensor<1x1x6x7xf32>, tensor<1x6x7x5xf32>)
  return %y, %next : tensor<1x1x6x7xf32>, tensor<1x6x7x5xf32>
}
