// RUN: lfc-opt %s --add-cache-tasks | FileCheck %s

// A recurrent state has forgotten all but its last position.
// CHECK: module attributes {graph.rewind_limit = 1 : i64}
graph.state @cache.0 cache : tensor<128xbf16>
graph.state @recurrent.0 cache : tensor<30xf32>

func.func @prefill() attributes {graph.batch = #graph.batch<sequence = 16, slots = 2, generates = true>} {
  %places = graph.input "sequence_tokens" : tensor<2x3xi32>
  %keys = graph.read @cache.0[0] : tensor<32x4xbf16>
  %state = graph.read @recurrent.0[0] : tensor<2x3x5xf32>
  return
}

func.func @train() {
  return
}

// A chunk of the KV cache's rows is copied at a time, and the whole of a state.
// CHECK-LABEL: func.func @copy_cache
// CHECK:       %[[OLD:.*]] = graph.read @cache.0[0]
// CHECK:       %[[ROWS:.*]] = graph.embedding %[[OLD]]{{.*}} -> tensor<6x4xbf16>
// CHECK:       %[[NEW:.*]] = graph.scatter %[[OLD]]{{.*}}, %[[ROWS]]
// CHECK-NEXT:  graph.write @cache.0[0], %[[NEW]]
// CHECK:       graph.embedding {{.*}} -> tensor<2x15xf32>
// CHECK:       graph.write @recurrent.0[0]

// CHECK-LABEL: func.func @clear_cache
// CHECK:       graph.write @cache.0[0], {{.*}} : tensor<128xbf16>
// CHECK:       graph.write @recurrent.0[0], {{.*}} : tensor<30xf32>
