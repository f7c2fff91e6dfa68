// RUN: lfc-opt %s --add-kv-cache=length=16 | FileCheck %s

// Both tasks share two caches.
// CHECK-COUNT-2: graph.state @cache.{{.}} other : tensor<512xbf16>
// CHECK-NOT:     graph.state

// CHECK-LABEL: func.func @prefill
// CHECK:       %[[OLD:.*]] = graph.read @cache.0[0] : tensor<32x16xbf16>
// CHECK:       %[[NEW:.*]] = graph.scatter %[[OLD]]{{.*}} tensor<6xi32>, tensor<6x16xbf16>)
// CHECK-NEXT:  graph.write @cache.0[0], %[[NEW]]
// CHECK-NEXT:  %[[KEYS:.*]] = graph.reshape %[[NEW]] {{.*}} -> tensor<2x16x2x8xbf16>
// CHECK:       graph.attention %arg0, %[[KEYS]], {{.*}} window = 5, whole_heads = 4, whole_length = 16{{.*}} tensor<2x4xi32>)
func.func @prefill(%q: tensor<2x3x4x8xbf16>, %k: tensor<2x3x2x8xbf16>, %v: tensor<2x3x2x8xbf16>) {
  %out, %lse = graph.attention %q, %k, %v <scale = 1.0 : f32, window = 5>
      : (tensor<2x3x4x8xbf16>, tensor<2x3x2x8xbf16>, tensor<2x3x2x8xbf16>) -> (tensor<2x3x4x8xbf16>, tensor<2x4x3xf32>)
  return
}

// CHECK-LABEL: func.func @decode
// CHECK:       graph.write @cache.0[0]
// CHECK:       graph.write @cache.1[0]
// CHECK:       graph.attention {{.*}} sinks %arg3 {{.*}} chunk = 4> : (tensor<2x1x4x8xbf16>, tensor<2x16x2x8xbf16>,
func.func @decode(%q: tensor<2x1x4x8xbf16>, %k: tensor<2x1x2x8xbf16>, %v: tensor<2x1x2x8xbf16>, %sinks: tensor<4xf32>) {
  %out, %lse = graph.attention %q, %k, %v sinks %sinks <scale = 1.0 : f32, chunk = 4>
      : (tensor<2x1x4x8xbf16>, tensor<2x1x2x8xbf16>, tensor<2x1x2x8xbf16>, tensor<4xf32>) -> (tensor<2x1x4x8xbf16>, tensor<2x4x1xf32>)
  return
}
