// RUN: lfc-opt %s --verify-memory --split-input-file --verify-diagnostics

func.func @reuse_after_the_last_use() {
  %a = exec.alloc activations at 0 : memref<1024xi8>
  %b = exec.alloc activations at 1024 : memref<2048xi8>
  %c = exec.alloc activations at 0 : memref<1024xi8>
  %x = exec.view %a[0] : memref<1024xi8> -> memref<16x16xf32>
  %y = exec.view %b[0] : memref<2048xi8> -> memref<16x16xf32>
  %z = exec.view %c[0] : memref<1024xi8> -> memref<16x16xf32>
  exec.gemm %x, %x -> %y : memref<16x16xf32>, memref<16x16xf32>, memref<16x16xf32>
  exec.gemm %y, %y -> %z : memref<16x16xf32>, memref<16x16xf32>, memref<16x16xf32>
  return
}

// -----

// expected-note @+2 {{by this}}
func.func @alive_together() {
  %a = exec.alloc activations at 1024 : memref<1024xi8>
  // expected-error @+1 {{takes bytes 0 to 2048 while 1024 to 2048 are in use}}
  %b = exec.alloc activations at 0 : memref<2048xi8>
  %c = exec.alloc activations at 2048 : memref<1024xi8>
  %x = exec.view %a[0] : memref<1024xi8> -> memref<16x16xf32>
  %y = exec.view %b[0] : memref<2048xi8> -> memref<16x16xf32>
  %z = exec.view %c[0] : memref<1024xi8> -> memref<16x16xf32>
  exec.gemm %x, %x -> %y : memref<16x16xf32>, memref<16x16xf32>, memref<16x16xf32>
  exec.gemm %y, %y -> %z : memref<16x16xf32>, memref<16x16xf32>, memref<16x16xf32>
  return
}

// -----

func.func @unplanned() {
  %a = exec.alloc activations at 0 : memref<1024xi8>
  // expected-error @+1 {{needs an offset that is a multiple of 256}}
  %b = exec.alloc activations : memref<2048xi8>
  %c = exec.alloc activations at 0 : memref<1024xi8>
  %x = exec.view %a[0] : memref<1024xi8> -> memref<16x16xf32>
  %y = exec.view %b[0] : memref<2048xi8> -> memref<16x16xf32>
  %z = exec.view %c[0] : memref<1024xi8> -> memref<16x16xf32>
  exec.gemm %x, %x -> %y : memref<16x16xf32>, memref<16x16xf32>, memref<16x16xf32>
  exec.gemm %y, %y -> %z : memref<16x16xf32>, memref<16x16xf32>, memref<16x16xf32>
  return
}

// -----

// expected-note @+1 {{by this}}
exec.buffer @masters weights 300 at 0
// expected-error @+1 {{takes bytes 256 to 260 while 0 to 300 are in use}}
exec.buffer @loss other 4 at 256

// -----

exec.buffer @keys cache 1024 at 0
func.func @learn() {
  // expected-error @+1 {{is of a cache, whose place this task's temporaries take}}
  %keys = exec.address @keys : memref<1024xi8>
  return
}
exec.entry "train" on 0 {
  exec.step run @learn[0]
}
