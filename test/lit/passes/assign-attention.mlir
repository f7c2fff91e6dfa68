// RUN: lfc-opt %s --split-input-file --assign-libraries=target=cuda:sm_80 | FileCheck %s --check-prefixes=ALL,SM80
// RUN: lfc-opt %s --split-input-file --assign-libraries=target=cuda:sm_90 | FileCheck %s --check-prefixes=ALL,SM90
// RUN: lfc-opt %s --split-input-file '--assign-libraries=target=cuda:sm_100 deterministic' | FileCheck %s --check-prefixes=ALL,SM100

// Ragged, each token takes 96 bytes of tables and 512 of descriptors. A mask takes 2 bytes a score.
// ALL-NOT: exec.fallbacks
// ALL-LABEL: @packed
// SM80: exec.attention {{.*}} memref<6291456xi8>
// SM90: exec.attention {{.*}} memref<4816896xi8>
// SM100: exec.attention {{.*}} memref<4816896xi8>
// ALL-NOT: generated
// ALL: exec.attention_grad {{.*}} workspace
// ALL-NOT: generated
// ALL: exec.attention {{.*}} memref<6291456xi8>

!x = memref<1x1024x2x64xbf16>
!lse = memref<1x2x1024xf32>
!spans = memref<1x1024x2xi32>

func.func @packed(%x: !x, %lse: !lse, %spans: !spans) {
  exec.attention %x, %x, %x -> %x, %lse spans %spans <scale = 1.0 : f32> : !x, !x, !x, !x, !lse, !spans
  exec.attention_grad %x, %x, %x, %x, %lse, %x -> %x, %x, %x spans %spans <scale = 1.0 : f32>
      : !x, !x, !x, !x, !lse, !x, !x, !x, !x, !spans
  exec.attention %x, %x, %x -> %x, %lse spans %spans <scale = 1.0 : f32, causal = false>
      : !x, !x, !x, !x, !lse, !spans
  return
}

// -----

// Every chip takes these forward passes, where no gradient follows.
// ALL-NOT: exec.fallbacks
// ALL-LABEL: @generating
// ALL-NOT: generated
// ALL: return

!q = memref<2x1x2x256xbf16>
!cache = memref<2x512x2x256xbf16>
!lse = memref<2x2x1xf32>

func.func @generating(%q: !q, %cache: !cache, %lse: !lse, %origin: memref<2x4xi32>) {
  exec.attention %q, %cache, %cache -> %q, %lse origin %origin
      <scale = 1.0 : f32, whole_heads = 2, whole_length = 512, softcap = 50.0 : f32, alibi = true>
      : !q, !cache, !cache, !q, !lse, memref<2x4xi32>
  return
}

// -----

// A gradient that the library lacks takes its forward pass with it.
// ALL-NOT: exec.fallbacks
// ALL-LABEL: @training
// SM80-COUNT-4: {exec.replacement = "preferred", generated}
// SM90-NOT: generated
// SM100-COUNT-4: {exec.replacement = "preferred", generated}
// ALL: return

!x = memref<1x128x2x64xbf16>
!wide = memref<1x128x2x256xbf16>
!lse = memref<1x2x128xf32>

func.func @training(%x: !x, %w: !wide, %lse: !lse) {
  exec.attention %x, %x, %x -> %x, %lse <scale = 1.0 : f32, softcap = 50.0 : f32> : !x, !x, !x, !x, !lse
  exec.attention %w, %w, %w -> %w, %lse <scale = 1.0 : f32> : !wide, !wide, !wide, !wide, !lse
  exec.attention_grad %x, %x, %x, %x, %lse, %x -> %x, %x, %x <scale = 1.0 : f32, softcap = 50.0 : f32>
      : !x, !x, !x, !x, !lse, !x, !x, !x, !x
  exec.attention_grad %w, %w, %w, %w, %lse, %w -> %w, %w, %w <scale = 1.0 : f32>
      : !wide, !wide, !wide, !wide, !lse, !wide, !wide, !wide, !wide
  return
}

// -----

// ALL-NOT: exec.fallbacks
// ALL-LABEL: @tower
// SM80: exec.attention_grad {{.*}} {exec.replacement = "candidate"}
// SM90: exec.attention_grad {{.*}} {exec.replacement = "candidate"}
// SM100: exec.attention_grad {{.*}} {exec.replacement = "preferred", generated}

!x = memref<1x128x2x72xbf16>
!lse = memref<1x2x128xf32>
!spans = memref<1x128x2xi32>

func.func @tower(%x: !x, %lse: !lse, %spans: !spans) {
  exec.attention_grad %x, %x, %x, %x, %lse, %x -> %x, %x, %x spans %spans <scale = 1.0 : f32, causal = false>
      : !x, !x, !x, !x, !lse, !x, !x, !x, !x, !spans
  return
}

// -----

// A ring merges its blocks by their lse, and a mask has a limit.
// ALL-NOT: exec.fallbacks
// ALL-LABEL: @refused
// ALL: exec.attention {{.*}} {exec.replacement = "preferred", generated}
// SM80: exec.attention {{.*}} {exec.replacement = "preferred", generated}
// SM90: exec.attention {{.*}} workspace

!x = memref<1x128x2x64xbf16>
!long = memref<1x65536x2x64xbf16>
!spans = memref<1x65536x2xi32>

func.func @refused(%x: !x, %lse: memref<1x2x128xf32>, %origin: memref<4xi32>, %spans: !spans,
                   %l: !long, %longLse: memref<1x2x65536xf32>) {
  exec.attention %x, %x, %x -> %x, %lse origin %origin spans %spans
      <scale = 1.0 : f32, whole_heads = 2, whole_length = 65536>
      : !x, !x, !x, !x, memref<1x2x128xf32>, memref<4xi32>, !spans
  exec.attention %l, %l, %l -> %l, %longLse spans %spans <scale = 1.0 : f32>
      : !long, !long, !long, !long, memref<1x2x65536xf32>, !spans
  return
}

// -----

// The library has no chunks and no gaps, and its ragged form keeps lse to itself.
// ALL-NOT: exec.fallbacks
// ALL-LABEL: @own
// ALL-COUNT-2: exec.attention {{.*}} {exec.replacement = "preferred", generated}
// SM80: exec.attention {{.*}} {exec.replacement = "candidate"}
// SM90: exec.attention {{.*}} {exec.replacement = "preferred", generated}

!x = memref<1x128x2x64xbf16>
!lse = memref<1x2x128xf32>
!spans = memref<1x128x5xi32>

func.func @own(%x: !x, %lse: !lse, %spans: !spans) {
  exec.attention %x, %x, %x -> %x, %lse <scale = 1.0 : f32, chunk = 32> : !x, !x, !x, !x, !lse
  exec.attention %x, %x, %x -> %x, %lse spans %spans <scale = 1.0 : f32, gaps = true> : !x, !x, !x, !x, !lse, !spans
  exec.attention %x, %x, %x -> %x, %lse spans %spans <scale = 1.0 : f32, shares_lse = true> : !x, !x, !x, !x, !lse, !spans
  return
}
