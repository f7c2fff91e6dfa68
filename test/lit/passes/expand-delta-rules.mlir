// RUN: lfc-opt %s --expand-delta-rules | FileCheck %s --implicit-check-not=graph.delta_rule
// RUN: lfc-opt %s --expand-delta-rules="kernel-value-size=8 kernel-key-size=8" | FileCheck %s --check-prefix=KERNELS
// RUN: lfc-opt %s --expand-delta-rules="kernel-value-size=8 kernel-key-size=8 tensor-cores=false" | FileCheck %s --check-prefix=CPU

// A CPU's kernels take any sizes and groups.
// CPU-NOT: graph.batch_matmul
// CPU:     graph.delta_rule_grad

!keys = tensor<1x30x2x5xbf16>
!values = tensor<1x30x6x7xbf16>
!heads = tensor<1x30x6xf32>
!channels = tensor<1x30x6x5xf32>

// 30 tokens are 4 chunks of 8, for each of 6 heads. The inverse and the states stay f32.
// CHECK-LABEL:   @forward
// CHECK-COUNT-2: graph.batch_matmul {{.*}} -> tensor<24x8x8xbf16>
// Blocks of 2 are written down, and those of 4 and 8 take two matmuls each.
// CHECK-COUNT-4: graph.batch_matmul {{.*}} -> tensor<24x8x8xf32>
// CHECK-NOT:     graph.batch_matmul {{.*}} -> tensor<24x8x8x
// Chunks are folded in pairs, and each pair then starts from its result.
// CHECK-COUNT-2: graph.batch_matmul {{.*}} -> tensor<12x5x7xf32>
// CHECK:         graph.split {{.*}} -> tensor<1x30x6x7xbf16>, tensor<1x2x6x7xbf16>
func.func @forward(%q: !keys, %k: !keys, %v: !values, %g: !heads, %beta: !heads) -> !values {
  %y = graph.delta_rule %q, %k, %v, %g, %beta {chunk = 8} : (!keys, !keys, !values, !heads, !heads) -> !values
  return %y : !values
}

// A decay for each channel is split at the middle of blocks of 2 to 32. One chunk has no states.
// CHECK-LABEL:   @backward
// CHECK-COUNT-5: math.absf {{.*}} tensor<6x32x5xf32>
// CHECK-NOT:     math.absf
// CHECK-NOT:     x5x7x
// CHECK:         return
func.func @backward(%q: !keys, %k: !keys, %v: !values, %g: !channels, %beta: !heads, %dy: !values, %at: tensor<1x30xi32>) -> (!keys, !keys, !values, !channels, !heads) {
  %d:5 = graph.delta_rule_grad %q, %k, %v, %g, %beta, %dy positions %at {chunk = 64}
      : (!keys, !keys, !values, !channels, !heads, !values, tensor<1x30xi32>) -> (!keys, !keys, !values, !channels, !heads)
  return %d#0, %d#1, %d#2, %d#3, %d#4 : !keys, !keys, !values, !channels, !heads
}

!token = tensor<1x1x2x4xf32>
!state = tensor<1x2x4x4xf32>

// CHECK-LABEL: @one_token
// CHECK-NOT:   matmul
// CHECK:       %[[NEXT:.*]] = arith.addf {{.*}} tensor<1x2x4x4xf32>
// CHECK-NOT:   matmul
// CHECK:       return %{{.*}}, %[[NEXT]]
func.func @one_token(%x: !token, %g: tensor<1x1x2xf32>, %state: !state) -> (!token, !state) {
  %y, %next = graph.delta_rule %x, %x, %x, %g, %g from %state {chunk = 64}
      : (!token, !token, !token, tensor<1x1x2xf32>, tensor<1x1x2xf32>, !state) -> (!token, !state)
  return %y, %next : !token, !state
}

// Only this one has rows of whole 16 bytes, and so stays for a target's kernels.
// KERNELS-NOT: graph.delta_rule
// KERNELS:     @aligned
// KERNELS:     graph.delta_rule
!aligned = tensor<1x30x6x8xbf16>
func.func @aligned(%x: !aligned, %g: !heads) -> !aligned {
  %y = graph.delta_rule %x, %x, %x, %g, %g {chunk = 8} : (!aligned, !aligned, !aligned, !heads, !heads) -> !aligned
  return %y : !aligned
}
