// RUN: lfc-opt %s --fuse --bufferize --split-input-file --verify-diagnostics | FileCheck %s

// CHECK: exec.buffer @s gradients 1024
graph.state @s gradients : tensor<256xf32>

// The two exponentials share a kernel, which stores over the matmul that dies there. The last
// matmul adds into the state, and the halves are computed into their places.
// CHECK:       exec.kernel @[[EXP:.*]] [memref<4x4xf32>] -> [memref<4x4xf32>] overwrites [0] alignment 16
// CHECK-NOT:   exec.kernel
// CHECK-LABEL: func.func @task
// CHECK:       exec.gemm %{{.*}} -> %[[A:[0-9]+]]
// CHECK-NEXT:  exec.launch @[[EXP]](%[[A]]) -> (%[[A]])
// CHECK:       exec.gemm %{{.*}} -> %[[B:[0-9]+]]
// CHECK-NEXT:  exec.launch @[[EXP]](%[[B]]) -> (%[[B]])
// CHECK-NEXT:  %[[SUM:.*]] = exec.view %[[STATE:.*]][64] : memref<1024xi8>
// CHECK-NEXT:  exec.gemm %[[B]], %{{.*}} -> %[[SUM]] {accumulate
// CHECK-NEXT:  %[[LEFT:.*]] = exec.view %[[STATE]][128] {{.*}} -> memref<4x4xf32, strided<[8, 1]>>
// CHECK-NEXT:  exec.gemm %{{.*}} -> %[[LEFT]]
// CHECK-NEXT:  %[[RIGHT:.*]] = exec.view %[[STATE]][144] {{.*}} -> memref<4x4xf32, strided<[8, 1]>>
// CHECK-NEXT:  exec.gemm %{{.*}} -> %[[RIGHT]]
func.func @task() {
  %x = graph.read @s[0] : tensor<4x4xf32>
  %0 = graph.matmul %x, %x : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %1 = math.exp %0 : tensor<4x4xf32>
  %2 = graph.matmul %1, %x : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %3 = math.exp %2 : tensor<4x4xf32>
  %old = graph.read @s[16] : tensor<4x4xf32>
  %new = graph.matmul %3, %x init %old : (tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  graph.write @s[16], %new : tensor<4x4xf32>
  %left = graph.matmul %1, %1 : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %right = graph.matmul %3, %3 : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %both = graph.concat %left, %right along 1 : tensor<4x4xf32>, tensor<4x4xf32> -> tensor<4x8xf32>
  graph.write @s[32], %both : tensor<4x8xf32>
  return
}

// -----

graph.state @s other : tensor<32xf32>

func.func @read_too_late() {
  %x = graph.read @s[0] : tensor<4x4xf32>
  %new = math.exp %x : tensor<4x4xf32>
  graph.write @s[0], %new : tensor<4x4xf32>
  // expected-error @+1 {{reads a state that a write has already reached}}
  %y = graph.matmul %x, %new : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  graph.write @s[16], %y : tensor<4x4xf32>
  return
}

// -----

graph.state @s other : tensor<32xf32>

func.func @shifted_over_itself() {
  %x = graph.read @s[0] : tensor<16xf32>
  // expected-error @+1 {{reads a state that a write has already reached}}
  %new = math.exp %x : tensor<16xf32>
  graph.write @s[4], %new : tensor<16xf32>
  return
}
