// RUN: lfc-opt %s --overlap-collectives | FileCheck %s

exec.kernel @k [memref<4x4xf32>] -> [memref<4x4xf32>] overwrites [0] alignment 1 {
^bb0(%x: tensor<4x4xf32>):
  %y = math.exp %x : tensor<4x4xf32>
  graph.yield %y : tensor<4x4xf32>
}

// CHECK:      %[[FIRST:.*]] = exec.start
// CHECK-NEXT: exec.gemm
// CHECK-NEXT: %[[SECOND:.*]] = exec.start
// CHECK-NEXT: exec.wait %[[FIRST]]
// CHECK-NEXT: exec.launch
// CHECK-NEXT: exec.gemm
// CHECK-NEXT: exec.wait %[[SECOND]]
// CHECK-NEXT: exec.gemm
func.func @task() {
  %a_bytes = exec.alloc activations : memref<64xi8>
  %a = exec.view %a_bytes[0] : memref<64xi8> -> memref<4x4xf32>
  %b_bytes = exec.alloc activations : memref<64xi8>
  %b = exec.view %b_bytes[0] : memref<64xi8> -> memref<4x4xf32>
  %c_bytes = exec.alloc activations : memref<64xi8>
  %c = exec.view %c_bytes[0] : memref<64xi8> -> memref<4x4xf32>
  %d_bytes = exec.alloc activations : memref<64xi8>
  %d = exec.view %d_bytes[0] : memref<64xi8> -> memref<4x4xf32>
  %first = exec.start all_reduce on #dist.channel<"gradients" over ["dp"] of 2> %a -> %a : memref<4x4xf32>, memref<4x4xf32>
  exec.wait %first
  exec.launch @k(%a) -> (%a) : (memref<4x4xf32>) -> memref<4x4xf32>
  exec.gemm %c, %c -> %b : memref<4x4xf32>, memref<4x4xf32>, memref<4x4xf32>
  %second = exec.start all_reduce on #dist.channel<"gradients" over ["dp"] of 2> %b -> %b : memref<4x4xf32>, memref<4x4xf32>
  exec.wait %second
  exec.gemm %c, %c -> %d : memref<4x4xf32>, memref<4x4xf32>, memref<4x4xf32>
  exec.gemm %b, %b -> %d : memref<4x4xf32>, memref<4x4xf32>, memref<4x4xf32>
  return
}
