// DEFINE: %{scaling} = block
// DEFINE: %{zero} = 1
// DEFINE: %{count} = 1
// DEFINE: %{store} = lfc-opt %s --apply-fp8="scaling=%{scaling} tensors blocks" --cut-stages --group-parameters=zero=%{zero} \
// DEFINE:   --read-weights --add-initializer=draws=false --store-fp8-weights=micro-batches=%{count}
// RUN: %{store} | FileCheck %s --check-prefix=WHOLE --implicit-check-not=@decayed.compute
// REDEFINE: %{scaling} = tensor
// REDEFINE: %{zero} = 3
// RUN: %{store} | FileCheck %s --check-prefix=ONCE --implicit-check-not=decayed.fp8
// REDEFINE: %{count} = 2
// RUN: %{store} | FileCheck %s --check-prefix=SHARD --implicit-check-not=@decayed.compute

dist.mesh ["pp", "dp"] [1, 2]
graph.parameter @w : tensor<32x16xf32> ["out", "in"] [#graph.segment<name = "w", shape = [32, 16], mean = 0.0 : f32, deviation = 0.02 : f32>] {summed = ["dp"]}
graph.parameter @head : tensor<32x16xf32> ["out", "in"] [#graph.segment<name = "head", shape = [32, 16], mean = 0.0 : f32, deviation = 0.02 : f32>] {summed = ["dp"]}

// A weight that something else reads too keeps its bf16 copy.
// WHOLE-LABEL: func.func @train
// WHOLE-DAG:   graph.read @decayed1.compute[0]
// WHOLE-DAG:   graph.read @decayed.fp8[0] {{.*}} tensor<32x16xf8E4M3FN>
// WHOLE-DAG:   graph.read @decayed.fp8_transposed[0] {{.*}} tensor<16x32xf8E4M3FN>
// WHOLE-LABEL: func.func @refresh
// WHOLE:       all_gather {{.*}} -> tensor<512xbf16>
// WHOLE:       %[[PLAIN:.*]], %{{.*}} = graph.quantize %[[W:.*]] by squares :
// WHOLE:       %[[TURNED:.*]], %{{.*}} = graph.quantize %[[W]] by squares {transposed}
// WHOLE:       graph.write @decayed.fp8[0], %[[PLAIN]]
// WHOLE:       graph.write @decayed.fp8_transposed[0], %[[TURNED]]

// ONCE: graph.read @decayed.compute[0]

// SHARD-LABEL: func.func @train
// SHARD:       %[[PLAIN:.*]] = graph.read @decayed.fp8[0] {{.*}} tensor<256xf8E4M3FN>
// SHARD-NEXT:  all_gather {{.*}} %[[PLAIN]]
// SHARD:       %[[TURNED:.*]] = graph.read @decayed.fp8_transposed[0] {{.*}} tensor<256xf8E4M3FN>
// SHARD-NEXT:  all_gather {{.*}} %[[TURNED]]
// SHARD:       %[[SCALE:.*]] = graph.read @decayed.fp8_scales0[0] {{.*}}input_gradient
// SHARD:       graph.matmul {{.*}} scales %{{.*}}, %[[SCALE]] by tensor
// SHARD-LABEL: func.func @refresh
// SHARD:       all_gather {{.*}} -> tensor<512xbf16>
// SHARD:       graph.write @decayed.fp8_scales0[0]
// SHARD:       %[[OWN:.*]] = graph.slice {{.*}} -> tensor<256xf8E4M3FN>
// SHARD-NEXT:  graph.write @decayed.fp8[0], %[[OWN]]
!x = tensor<16x16xbf16>
!y = tensor<16x32xbf16>
!w = tensor<32x16xbf16>
func.func @train(%x: !x) -> (!x, !y) {
  %w = graph.weight @w {graph.layer = 0} : !w
  %head = graph.weight @head : !w
  %y = graph.matmul %x, %w {transpose_rhs, graph.layer = 0} : (!x, !w) -> !y
  %logits = graph.matmul %x, %head {transpose_rhs} : (!x, !w) -> !y
  %dx = graph.matmul %y, %w {graph.layer = 0, graph.phase = "input_gradient"} : (!y, !w) -> !x
  return %dx, %logits : !x, !y
}
