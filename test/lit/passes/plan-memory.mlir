// RUN: lfc-opt %s --split-input-file --plan-memory --verify-memory | FileCheck %s

// CHECK: exec.buffer @masters weights 300 at 256
// CHECK: exec.buffer @tokens other 64 input "tokens" at 0
exec.buffer @masters weights 300
exec.buffer @tokens other 64 input "tokens"

// The largest goes first. The other two are never alive together.
// CHECK:      exec.alloc activations at 2816
// CHECK-NEXT: exec.alloc activations at 768
// CHECK-NEXT: exec.alloc activations at 2816
func.func @task() {
  %a = exec.alloc activations : memref<1024xi8>
  %b = exec.alloc activations : memref<2048xi8>
  %c = exec.alloc activations : memref<1024xi8>
  %x = exec.view %a[0] : memref<1024xi8> -> memref<16x16xf32>
  %y = exec.view %b[0] : memref<2048xi8> -> memref<16x16xf32>
  %z = exec.view %c[0] : memref<1024xi8> -> memref<16x16xf32>
  exec.gemm %x, %x -> %y : memref<16x16xf32>, memref<16x16xf32>, memref<16x16xf32>
  exec.gemm %y, %y -> %z : memref<16x16xf32>, memref<16x16xf32>, memref<16x16xf32>
  return
}

// -----

// Training's temporaries take the cache's place, and those of decoding come after it.
// CHECK: exec.buffer @keys cache 1024 at 512
// CHECK: exec.alloc activations at 512
// CHECK: exec.alloc activations at 1536
exec.buffer @keys cache 1024
exec.buffer @masters weights 300
func.func @learn() {
  %a = exec.alloc activations : memref<2048xi8>
  %x = exec.view %a[0] : memref<2048xi8> -> memref<16x16xf32>
  %y = exec.view %a[1024] : memref<2048xi8> -> memref<16x16xf32>
  exec.gemm %x, %x -> %y : memref<16x16xf32>, memref<16x16xf32>, memref<16x16xf32>
  return
}
func.func @decode() {
  %a = exec.alloc activations : memref<2048xi8>
  %x = exec.view %a[0] : memref<2048xi8> -> memref<16x16xf32>
  %y = exec.view %a[1024] : memref<2048xi8> -> memref<16x16xf32>
  exec.gemm %x, %x -> %y : memref<16x16xf32>, memref<16x16xf32>, memref<16x16xf32>
  return
}
exec.entry "train" on 0 {
  exec.step run @learn[0]
}
