// RUN: lfc-opt %s --fuse-matmuls | FileCheck %s

!bytes = memref<65536xi8>
!x = memref<8x16xbf16>
!w = memref<16x16xbf16>
!half = memref<8x8xbf16>
!t = tensor<8x16xbf16>
!h = tensor<8x8xbf16>
!f = tensor<8x16xf32>
#tokens = #graph.extent<name = "tokens", size = 8>

exec.buffer @x other 65536
exec.buffer @w weights 65536
exec.buffer @y other 65536

exec.kernel @square [!x] -> [!x] overwrites [-1] alignment 1 {
^bb0(%x: !t):
  %y = arith.mulf %x, %x : !t
  graph.yield %y : !t
}

exec.kernel @gate [!x] -> [!half] overwrites [-1] alignment 1 {
^bb0(%x: !t):
  %parts:2 = graph.split %x along 1 : !t -> !h, !h
  %y = arith.mulf %parts#0, %parts#1 : !h
  graph.yield %y : !h
}

exec.kernel @first_half [!x] -> [!half] overwrites [-1] alignment 1 {
^bb0(%x: !t):
  %parts:2 = graph.split %x along 1 : !t -> !h, !h
  %y = arith.mulf %parts#0, %parts#0 : !h
  graph.yield %y : !h
}

exec.kernel @normalize [!x] -> [!x] overwrites [-1] alignment 1 {
^bb0(%x: !t):
  %wide = arith.extf %x : !t to !f
  %sums = graph.reduce sum %wide [1] : !f -> tensor<8xf32>
  %repeated = graph.broadcast %sums [0] : tensor<8xf32> -> !f
  %shares = arith.divf %wide, %repeated : !f
  %y = arith.truncf %shares : !f to !t
  graph.yield %y : !t
}

exec.kernel @square_column [memref<8x1xbf16>] -> [memref<8x1xbf16>] overwrites [-1] alignment 1 {
^bb0(%x: tensor<8x1xbf16>):
  %y = arith.mulf %x, %x : tensor<8x1xbf16>
  graph.yield %y : tensor<8x1xbf16>
}

// The prologue and the matmul move past commands that concern neither.
// CHECK-LABEL: @both
// CHECK:      exec.launch @normalize
// CHECK-NEXT: exec.gemm
// CHECK-NEXT: exec.replaceable "matmul"
// CHECK-NEXT:   exec.launch @square
// CHECK-NEXT:   exec.gemm
// CHECK-NEXT:   exec.launch @gate
// CHECK-NEXT: }
func.func @both() {
  %x_bytes = exec.address @x : !bytes
  %w_bytes = exec.address @w : !bytes
  %y_bytes = exec.address @y : !bytes
  %a_bytes = exec.alloc activations : !bytes
  %c_bytes = exec.alloc activations : !bytes
  %x = exec.view %x_bytes[0] : !bytes -> !x
  %w = exec.view %w_bytes[0] : !bytes -> !w
  %y = exec.view %y_bytes[0] : !bytes -> !half
  %other = exec.view %y_bytes[256] : !bytes -> !x
  %a = exec.view %a_bytes[0] : !bytes -> !x
  %c = exec.view %c_bytes[0] : !bytes -> !x
  exec.launch @square(%x) -> (%a) : (!x) -> !x
  exec.gemm %a, %w -> %c : !x, !w, !x
  exec.launch @normalize(%x) -> (%other) : (!x) -> !x
  exec.gemm %x, %w -> %other : !x, !w, !x
  exec.launch @gate(%c) -> (%y) : (!x) -> !half
  return
}

// CHECK-LABEL: @no_epilogue
// CHECK-NOT: exec.replaceable
func.func @no_epilogue() {
  %x_bytes = exec.address @x : !bytes
  %w_bytes = exec.address @w : !bytes
  %y_bytes = exec.address @y : !bytes
  %c_bytes = exec.alloc activations : !bytes
  %x = exec.view %x_bytes[0] : !bytes -> !x
  %w = exec.view %w_bytes[0] : !bytes -> !w
  %y = exec.view %y_bytes[0] : !bytes -> !x
  %half = exec.view %y_bytes[0] : !bytes -> !half
  %c = exec.view %c_bytes[0] : !bytes -> !x
  // It needs the result again once it has whole rows.
  exec.gemm %x, %w -> %c : !x, !w, !x
  exec.launch @normalize(%c) -> (%y) : (!x) -> !x
  // It leaves a part of the result out.
  exec.gemm %x, %w -> %c : !x, !w, !x
  exec.launch @first_half(%c) -> (%half) : (!x) -> !half
  // It writes an operand.
  exec.gemm %x, %w -> %c : !x, !w, !x
  exec.launch @square(%c) -> (%x) : (!x) -> !x
  // It runs on rows that the matmul skips.
  exec.gemm %x, %w -> %c {graph.extent = #tokens} : !x, !w, !x
  exec.launch @square(%c) -> (%y) : (!x) -> !x
  // The matmul cannot move past a launch that writes its operand.
  exec.gemm %x, %w -> %c : !x, !w, !x
  exec.launch @square(%y) -> (%x) : (!x) -> !x
  exec.launch @square(%c) -> (%y) : (!x) -> !x
  // The first matmul hides a collective that the second needs.
  %sum = exec.start all_reduce on #dist.channel<"gradients" over ["dp"] of 2> %y -> %y : !x, !x
  exec.wait %sum
  %d = exec.view %c_bytes[256] : !bytes -> !x
  exec.gemm %x, %w -> %c : !x, !w, !x
  exec.gemm %y, %w -> %d : !x, !w, !x
  exec.launch @square(%c) -> (%y) : (!x) -> !x
  return
}

// CHECK-LABEL: @no_prologue
// CHECK-NOT: exec.replaceable
func.func @no_prologue() {
  %x_bytes = exec.address @x : !bytes
  %w_bytes = exec.address @w : !bytes
  %y_bytes = exec.address @y : !bytes
  %x = exec.view %x_bytes[0] : !bytes -> !x
  %w = exec.view %w_bytes[0] : !bytes -> !w
  %y = exec.view %y_bytes[0] : !bytes -> !x
  // Its output has a second reader.
  %a_bytes = exec.alloc activations : !bytes
  %a = exec.view %a_bytes[0] : !bytes -> !x
  exec.launch @square(%x) -> (%a) : (!x) -> !x
  exec.gemm %a, %w -> %y : !x, !w, !x
  exec.gemm %a, %w -> %y : !x, !w, !x
  // The matmul writes its input.
  %b_bytes = exec.alloc activations : !bytes
  %b = exec.view %b_bytes[0] : !bytes -> !x
  exec.launch @square(%x) -> (%b) : (!x) -> !x
  exec.gemm %b, %w -> %x : !x, !w, !x
  // It would run again for each of 64 columns of tiles.
  %d_bytes = exec.alloc activations : !bytes
  %c_bytes = exec.alloc activations : memref<131072xi8>
  %column = exec.view %x_bytes[0] : !bytes -> memref<8x1xbf16>
  %row = exec.view %w_bytes[0] : !bytes -> memref<1x8192xbf16>
  %d = exec.view %d_bytes[0] : !bytes -> memref<8x1xbf16>
  %c = exec.view %c_bytes[0] : memref<131072xi8> -> memref<8x8192xbf16>
  exec.launch @square_column(%column) -> (%d) : (memref<8x1xbf16>) -> memref<8x1xbf16>
  exec.gemm %d, %row -> %c : memref<8x1xbf16>, memref<1x8192xbf16>, memref<8x8192xbf16>
  return
}

// CHECK-LABEL: @low_rank_term
// CHECK:      exec.replaceable "matmul"
// CHECK-NEXT:   exec.gemm %[[H:.*]], %{{.*}} -> %[[Y:[0-9]+]] :
// CHECK-NEXT:   exec.gemm %{{.*}} -> %[[Y]] {accumulate}
// CHECK-NEXT: }
// CHECK-NOT:  exec.replaceable
func.func @low_rank_term() {
  %x_bytes = exec.address @x : !bytes
  %w_bytes = exec.address @w : !bytes
  %y_bytes = exec.address @y : !bytes
  %h_bytes = exec.alloc activations : !bytes
  %x = exec.view %x_bytes[0] : !bytes -> !x
  %w = exec.view %w_bytes[0] : !bytes -> !w
  %y = exec.view %y_bytes[0] : !bytes -> !x
  %h = exec.view %h_bytes[0] : !bytes -> !x
  exec.gemm %h, %w -> %y : !x, !w, !x
  exec.gemm %x, %w -> %y {accumulate} : !x, !w, !x
  // Its factor changes before the main matmul runs.
  exec.gemm %h, %w -> %y : !x, !w, !x
  exec.gemm %x, %w -> %h : !x, !w, !x
  exec.gemm %x, %w -> %y {accumulate} : !x, !w, !x
  return
}
