// RUN: lfc-opt %s --add-recurrent-state | FileCheck %s

// Both tasks share the states of a scan and a delta rule, which are f32 in any precision, and a convolution's last inputs.
// CHECK-DAG: graph.state @recurrent.0 cache : tensor<48xf32>
// CHECK-DAG: graph.state @recurrent.1 cache : tensor<80xf32>
// CHECK-DAG: graph.state @recurrent.2 cache : tensor<80xf32>
// CHECK-NOT: graph.state

// CHECK-LABEL: func.func @prefill
// CHECK:       graph.read @recurrent.0[0] : tensor<2x3x8xf32>
// CHECK:       %[[ALL:.*]] = graph.concat %{{.*}} along 1 {{.*}} -> tensor<2x9x8xf32>
// CHECK-NEXT:  graph.convolution %[[ALL]], %arg1
// CHECK:       %[[LAST:.*]] = graph.embedding {{.*}} (tensor<18x8xf32>, tensor<2x3xi32>)
// CHECK-NEXT:  graph.write @recurrent.0[0], %[[LAST]]
// CHECK:       %[[OLD:.*]] = graph.read @recurrent.1[0] : tensor<2x2x4x5xf32>
// CHECK:       %[[KEPT:.*]] = arith.select %{{.*}}, %[[OLD]]
// CHECK:       %{{.*}}, %[[NEXT:.*]] = graph.scan {{.*}} from %[[KEPT]] {chunk = 6
// CHECK:       graph.write @recurrent.1[0], %[[NEXT]]
// CHECK:       graph.read @recurrent.2[0] : tensor<2x2x5x4xf32>
// CHECK:       %{{.*}}, %[[CORRECTED:.*]] = graph.delta_rule {{.*}} from %{{.*}} {chunk = 4
// CHECK:       graph.write @recurrent.2[0], %[[CORRECTED]]
func.func @prefill(%x: tensor<1x12x8xf32>, %w: tensor<8x1x4xf32>, %k: tensor<1x12x1x5xbf16>, %v: tensor<1x12x2x4xbf16>, %a: tensor<1x12x2xf32>)
    attributes {graph.batch = #graph.batch<sequence = 16, slots = 2, generates = true>} {
  %c = graph.convolution %x, %w : (tensor<1x12x8xf32>, tensor<8x1x4xf32>) -> tensor<1x12x8xf32>
  %y = graph.scan %k, %k, %v, %a {chunk = 4}
      : (tensor<1x12x1x5xbf16>, tensor<1x12x1x5xbf16>, tensor<1x12x2x4xbf16>, tensor<1x12x2xf32>) -> tensor<1x12x2x4xbf16>
  %z = graph.delta_rule %k, %k, %v, %a, %a {chunk = 4}
      : (tensor<1x12x1x5xbf16>, tensor<1x12x1x5xbf16>, tensor<1x12x2x4xbf16>, tensor<1x12x2xf32>, tensor<1x12x2xf32>) -> tensor<1x12x2x4xbf16>
  return
}

// CHECK-LABEL: func.func @decode
// CHECK:       graph.write @recurrent.0[0]
// CHECK:       graph.write @recurrent.1[0]
// CHECK:       graph.write @recurrent.2[0]
func.func @decode(%x: tensor<1x2x8xf32>, %w: tensor<8x1x4xf32>, %k: tensor<1x2x1x5xbf16>, %v: tensor<1x2x2x4xbf16>, %a: tensor<1x2x2xf32>)
    attributes {graph.batch = #graph.batch<sequence = 16, slots = 2, generates = true>} {
  %c = graph.convolution %x, %w : (tensor<1x2x8xf32>, tensor<8x1x4xf32>) -> tensor<1x2x8xf32>
  %y = graph.scan %k, %k, %v, %a {chunk = 4}
      : (tensor<1x2x1x5xbf16>, tensor<1x2x1x5xbf16>, tensor<1x2x2x4xbf16>, tensor<1x2x2xf32>) -> tensor<1x2x2x4xbf16>
  %z = graph.delta_rule %k, %k, %v, %a, %a {chunk = 4}
      : (tensor<1x2x1x5xbf16>, tensor<1x2x1x5xbf16>, tensor<1x2x2x4xbf16>, tensor<1x2x2xf32>, tensor<1x2x2xf32>) -> tensor<1x2x2x4xbf16>
  return
}
