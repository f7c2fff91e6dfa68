// RUN: lfc-opt %s --limit-tokens | FileCheck %s --check-prefix=LIMITED
// RUN: lfc-opt %s --insert-copies --limit-tokens --fuse --limit-rows --bufferize \
// RUN:   --assign-libraries=target=cuda:sm_90 | FileCheck %s --check-prefix=TILES
// RUN: lfc-opt %s --insert-copies --limit-tokens --fuse --limit-rows --bufferize \
// RUN:   --assign-libraries=target=emulated:generic | FileCheck %s --check-prefix=PLAIN

graph.state @result other : tensor<256xbf16>

#tokens = #graph.extent<name = "tokens", size = 16>
!x = tensor<1x16x2x8xbf16>
!each = tensor<1x16x2xf32>

// A scan stops at the real tokens, so nothing has to clear the rows after them.
// LIMITED-NOT: arith.select
// LIMITED:     %[[COUNT:.*]] = graph.input "extent"
// LIMITED:     graph.scan {{.*}} count %[[COUNT]]
// TILES-NOT:   exec.fallbacks
// TILES:       exec.scan {{.*}} count {{.*}} workspace {{.*}} exec.replacement = "preferred"
// PLAIN:       exec.fallbacks = ["each scan runs as a slower, generated kernel
// PLAIN-NOT:   {{workspace|exec.replacement}}
func.func @train() {
  %in = graph.input "x" {extent = #tokens} : !each
  %a = math.sin %in : !each
  %wide = graph.broadcast %a [0, 1, 2] : !each -> tensor<1x16x2x8xf32>
  %x = arith.truncf %wide : tensor<1x16x2x8xf32> to !x
  %y = graph.scan %x, %x, %x, %a {chunk = 16} : (!x, !x, !x, !each) -> !x
  graph.write @result[0], %y : !x
  return
}
