// RUN: lfc-opt %s --expand-scans | FileCheck %s --implicit-check-not=graph.scan
// RUN: lfc-opt %s '--expand-scans=kernel-head-size=8 kernel-state-size=16' --expand-composites \
// RUN:   | FileCheck %s --check-prefix=KERNELS --implicit-check-not=graph.scan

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

!small = tensor<1x4x2x8xbf16>
!large = tensor<1x4x2x16xbf16>
!wide = tensor<1x4x2x8xf32>
!each = tensor<1x4x2xf32>
!state = tensor<1x2x8x8xf32>

// The step scales what the state takes in, and the skip what is added to the output.
// CHECK-LABEL:   @scaled
// CHECK:         graph.broadcast %arg2
// CHECK:         graph.batch_matmul
// CHECK:         graph.broadcast %arg3
// KERNELS-LABEL: @scaled
// KERNELS-NEXT:  graph.scan %arg0
// KERNELS-NEXT:  graph.scan_grad %arg0
func.func @scaled(%x: !small, %a: !each, %step: !each, %skip: !each) -> (!small, !each) {
  %y = graph.scan %x, %x, %x, %a scales %step, %skip {chunk = 4}
      : (!small, !small, !small, !each, !each, !each) -> !small
  %d:6 = graph.scan_grad %x, %x, %x, %a, %x scales %step, %skip {chunk = 4}
      : (!small, !small, !small, !each, !small, !each, !each) -> (!small, !small, !small, !each, !each, !each)
  return %y, %d#4 : !small, !each
}

// The kernels take neither a larger head, nor f32, nor a state to go on from.
// KERNELS-LABEL: @no_kernels
func.func @no_kernels(%x: !small, %v: !large, %w: !wide, %a: !each, %state: !state) -> (!large, !wide, !state) {
  %0 = graph.scan %x, %x, %v, %a {chunk = 4} : (!small, !small, !large, !each) -> !large
  %1 = graph.scan %w, %w, %w, %a {chunk = 4} : (!wide, !wide, !wide, !each) -> !wide
  %2:2 = graph.scan %x, %x, %x, %a from %state {chunk = 4} : (!small, !small, !small, !each, !state) -> (!small, !state)
  return %0, %1, %2#1 : !large, !wide, !state
}
