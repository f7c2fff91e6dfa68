// RUN: lfc-opt %s --split-input-file --verify-diagnostics --plan-memory --verify-memory | FileCheck %s --check-prefix=PLAN
// RUN: lfc-opt %s --split-input-file --verify-diagnostics --assign-libraries=target=cpu | FileCheck %s --check-prefix=UNWRAPPED
// RUN: lfc-opt %s --split-input-file --verify-diagnostics '--assign-libraries=target=cuda:sm_90 kernels=own' | FileCheck %s --check-prefix=UNWRAPPED

// All of its operands are alive at once, so the last result cannot take the first operand's place.
// PLAN:      exec.alloc activations at 0
// PLAN-NEXT: exec.alloc activations at 256
// PLAN-NEXT: exec.alloc activations at 512

// No family of kernels knows this kind, so its commands stand on their own.
// UNWRAPPED-NOT:     replace
// UNWRAPPED-COUNT-2: exec.gemm
// UNWRAPPED-NOT:     replace

!bytes = memref<256xi8>
!matrix = memref<8x8xf32>

func.func @task() {
  %first = exec.alloc activations : !bytes
  %second = exec.alloc activations : !bytes
  %third = exec.alloc activations : !bytes
  %a = exec.view %first[0] : !bytes -> !matrix
  %b = exec.view %second[0] : !bytes -> !matrix
  %c = exec.view %third[0] : !bytes -> !matrix
  exec.replaceable "chain" {
    exec.gemm %a, %a -> %b : !matrix, !matrix, !matrix
    exec.gemm %b, %b -> %c : !matrix, !matrix, !matrix
  }
  return
}

// -----

func.func @task() {
  // expected-error @+1 {{needs launches, matmuls or scatters that have no replacement of their own}}
  exec.replaceable "matmul" {
    %bytes = exec.alloc activations : memref<256xi8>
  }
  return
}
