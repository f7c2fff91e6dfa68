// RUN: lfc-opt %s --add-kv-cache | FileCheck %s
// RUN: lfc-opt %s --add-kv-cache=rings=false | FileCheck %s --check-prefix=WHOLE

// Both tasks share the caches. A layer with a window has rings of that size, and latent attention only its latents.
// CHECK-DAG: graph.state @cache.0 cache : tensor<512xbf16>
// CHECK-DAG: graph.state @cache.1 cache : tensor<512xbf16>
// CHECK-DAG: graph.state @cache.2 cache : tensor<160xbf16>
// CHECK-DAG: graph.state @cache.3 cache : tensor<160xbf16>
// CHECK-DAG: graph.state @cache.4 cache : tensor<192xbf16>
// CHECK-NOT: graph.state
// WHOLE-COUNT-4: graph.state {{.*}} tensor<512xbf16>

// CHECK-LABEL: func.func @prefill
// CHECK:       %[[OLD:.*]] = graph.read @cache.0[0] : tensor<32x16xbf16>
// CHECK:       %[[NEW:.*]] = graph.scatter %[[OLD]]{{.*}} tensor<6xi32>, tensor<6x16xbf16>)
// CHECK-NEXT:  graph.write @cache.0[0], %[[NEW]]
// CHECK-NEXT:  %[[KEYS:.*]] = graph.reshape %[[NEW]] {{.*}} -> tensor<2x16x2x8xbf16>
// CHECK:       graph.attention %{{.*}}, %[[KEYS]], {{.*}} sinks %arg3 {{.*}} whole_length = 16, chunk = 4>
// CHECK:       graph.attention {{.*}} window = 5{{.*}} : (tensor<2x3x4x8xbf16>, tensor<2x8x2x8xbf16>,
// CHECK:       graph.attention {{.*}} : (tensor<2x3x4x6xbf16>, tensor<2x16x1x6xbf16>,
func.func @prefill(%q: tensor<1x6x4x8xbf16>, %k: tensor<1x6x2x8xbf16>, %v: tensor<1x6x2x8xbf16>, %sinks: tensor<4xf32>,
                  %latent: tensor<1x6x6xbf16>, %up: tensor<56x4xbf16>)
    attributes {graph.batch = #graph.batch<sequence = 16, slots = 2, generates = true>} {
  %all:2 = graph.attention %q, %k, %v sinks %sinks <scale = 1.0 : f32, chunk = 4>
      : (tensor<1x6x4x8xbf16>, tensor<1x6x2x8xbf16>, tensor<1x6x2x8xbf16>, tensor<4xf32>) -> (tensor<1x6x4x8xbf16>, tensor<1x4x6xf32>)
  %recent:2 = graph.attention %q, %k, %v <scale = 1.0 : f32, window = 5>
      : (tensor<1x6x4x8xbf16>, tensor<1x6x2x8xbf16>, tensor<1x6x2x8xbf16>) -> (tensor<1x6x4x8xbf16>, tensor<1x4x6xf32>)
  %absorbed = graph.sparse_attention %q, %latent, %up {scale = 1.0 : f32}
      : (tensor<1x6x4x8xbf16>, tensor<1x6x6xbf16>, tensor<56x4xbf16>) -> tensor<1x6x4x8xbf16>
  return
}

// One token sees a whole ring.
// CHECK-LABEL: func.func @decode
// CHECK:       graph.attention {{.*}} : (tensor<2x1x4x8xbf16>, tensor<2x16x2x8xbf16>,
// CHECK:       graph.attention {{.*}} f32, whole_heads = 4, whole_length = 5> : (tensor<2x1x4x8xbf16>, tensor<2x5x2x8xbf16>,
// CHECK:       graph.write @cache.4[0]
func.func @decode(%q: tensor<1x2x4x8xbf16>, %k: tensor<1x2x2x8xbf16>, %v: tensor<1x2x2x8xbf16>, %sinks: tensor<4xf32>,
                  %latent: tensor<1x2x6xbf16>, %up: tensor<56x4xbf16>)
    attributes {graph.batch = #graph.batch<sequence = 16, slots = 2, generates = true>} {
  %all:2 = graph.attention %q, %k, %v sinks %sinks <scale = 1.0 : f32, chunk = 4>
      : (tensor<1x2x4x8xbf16>, tensor<1x2x2x8xbf16>, tensor<1x2x2x8xbf16>, tensor<4xf32>) -> (tensor<1x2x4x8xbf16>, tensor<1x4x2xf32>)
  %recent:2 = graph.attention %q, %k, %v <scale = 1.0 : f32, window = 5>
      : (tensor<1x2x4x8xbf16>, tensor<1x2x2x8xbf16>, tensor<1x2x2x8xbf16>) -> (tensor<1x2x4x8xbf16>, tensor<1x4x2xf32>)
  %absorbed = graph.sparse_attention %q, %latent, %up {scale = 1.0 : f32}
      : (tensor<1x2x4x8xbf16>, tensor<1x2x6xbf16>, tensor<56x4xbf16>) -> tensor<1x2x4x8xbf16>
  return
}

// CHECK-LABEL: func.func @train
// CHECK-NEXT:  graph.attention %arg0, %arg0, %arg0
func.func @train(%x: tensor<1x2x4x8xbf16>) {
  %out:2 = graph.attention %x, %x, %x <scale = 1.0 : f32>
      : (tensor<1x2x4x8xbf16>, tensor<1x2x4x8xbf16>, tensor<1x2x4x8xbf16>) -> (tensor<1x2x4x8xbf16>, tensor<1x4x2xf32>)
  return
}
