// RUN: lfc-opt %s --assign-libraries=target=cpu | FileCheck %s --check-prefix=CPU
// RUN: lfc-opt %s --assign-libraries=target=cuda:sm_90 | FileCheck %s --check-prefix=CUDA
// RUN: lfc-opt %s '--assign-libraries=target=cuda:sm_90 deterministic' | FileCheck %s --check-prefix=DETERMINISTIC
// RUN: lfc-opt %s --assign-libraries=target=emulated:generic | FileCheck %s --check-prefix=GENERIC
// RUN: lfc-opt %s --assign-libraries=target=cuda:sm_80 | FileCheck %s --check-prefix=OLD
// RUN: lfc-opt %s --assign-libraries=target=cuda:sm_100 | FileCheck %s --check-prefix=NEW

// CPU-NOT: {{workspace|generated}}

// CUDA: exec.fallbacks = ["attention runs as a slower, generated kernel: the library has no f32 attention; precision=bf16 is faster"]
// CUDA: exec.gemm {{.*}} workspace
// CUDA: exec.attention {{.*}} {exec.replacement = "preferred", generated}
// CUDA: exec.attention {{.*}} {generated}

// DETERMINISTIC-COUNT-2: exec.attention {{.*}}generated}

// The deterministic backward pass stores 2 x 128 x 128 scores in bf16.
// CUDA: exec.attention_grad {{.*}} memref<4392960xi8>
// DETERMINISTIC: exec.attention_grad {{.*}} memref<4458496xi8>

// GENERIC: exec.gemm {{.*}} {generated}

// CUDA-LABEL: @experts
// CUDA: exec.grouped_gemm {{.*}} workspace {{.*}} {exec.replacement = "candidate"}
// CUDA: exec.grouped_gemm {{.*}} {exec.replacement = "preferred", generated}
// CUDA: exec.attention {{.*}} workspace
// NEW: exec.fallbacks = {{.*}}kernels for an older chip, well below the peak of sm_100

// CUDA-LABEL: @unmasked
// CUDA: exec.attention {{.*}} {exec.replacement = "preferred", generated}
// CUDA: exec.attention {{.*}} workspace
// OLD-LABEL: @unmasked
// OLD-NOT: generated

!half = memref<1x64x2x64xbf16>
!single = memref<1x64x2x64xf32>
!lse = memref<1x2x64xf32>

func.func @task(%m: memref<8x8xf32>, %h: !half, %s: !single, %lse: !lse, %random: memref<8xi32>) {
  exec.gemm %m, %m -> %m : memref<8x8xf32>, memref<8x8xf32>, memref<8x8xf32>
  exec.attention %h, %h, %h -> %h, %lse random %random <scale = 1.0 : f32, dropout = 0.1 : f32>
      : !half, !half, !half, !half, !lse, memref<8xi32>
  exec.attention %s, %s, %s -> %s, %lse <scale = 1.0 : f32> : !single, !single, !single, !single, !lse
  exec.attention_grad %h, %h, %h, %h, %lse, %h -> %h, %h, %h <scale = 1.0 : f32>
      : !half, !half, !half, !half, !lse, !half, !half, !half, !half
  return
}

!rows = memref<32x16xbf16>
!keys = memref<1x64x2x192xbf16>
!values = memref<1x64x2x128xbf16>

func.func @experts(%a: !rows, %b: memref<2x16x16xbf16>, %odd: memref<2x16x12xbf16>, %c: memref<32x12xbf16>,
                   %offsets: memref<3xi32>, %k: !keys, %v: !values, %lse: !lse) {
  exec.grouped_gemm %a, %b, %offsets -> %a : !rows, memref<2x16x16xbf16>, memref<3xi32>, !rows
  exec.grouped_gemm %a, %odd, %offsets -> %c : !rows, memref<2x16x12xbf16>, memref<3xi32>, memref<32x12xbf16>
  exec.attention %k, %k, %v -> %v, %lse <scale = 1.0 : f32> : !keys, !keys, !values, !values, !lse
  return
}

!whole = memref<1x128x2x64xbf16>

func.func @unmasked(%h: !half, %lse: !lse, %w: !whole, %long: memref<1x2x128xf32>) {
  exec.attention %h, %h, %h -> %h, %lse <scale = 1.0 : f32, causal = false> : !half, !half, !half, !half, !lse
  exec.attention %w, %w, %w -> %w, %long <scale = 1.0 : f32, causal = false>
      : !whole, !whole, !whole, !whole, memref<1x2x128xf32>
  return
}
