// RUN: lfc-opt %s --cut-stages --group-parameters --read-weights --accumulate-gradients --add-adamw | FileCheck %s
// RUN: lfc-opt %s --cut-stages --group-parameters --read-weights --accumulate-gradients --add-adamw --fuse | FileCheck %s --check-prefix=FUSED
// RUN: lfc-opt %s --cut-stages --group-parameters=packs --read-weights --accumulate-gradients --add-adamw --fuse | FileCheck %s --check-prefix=PACKED

// CHECK: graph.group @decayed {{.*}} optimizer = {exp_avg = @decayed.exp_avg, exp_avg_sq = @decayed.exp_avg_sq}
graph.parameter @w : tensor<4x4xf32> ["out", "in"] [#graph.segment<name = "w", shape = [4, 4], mean = 0.0 : f32, deviation = 0.02 : f32>]

func.func @train() {
  %w = graph.weight @w : tensor<4x4xbf16>
  return
}

// Every state keeps its old value unless the norm and the loss are finite.
// CHECK:       run @train[0]
// CHECK-NEXT:  run @update[0]
// CHECK-LABEL: func.func @update
// CHECK:       graph.write @grad_norm[0], %[[NORM:.*]] :
// CHECK:       %[[BOTH:.*]] = arith.addf %[[NORM]], %{{[0-9]+}} :
// CHECK:       %[[FINITE:.*]] = arith.cmpf olt, %[[BOTH]]
// CHECK:       %[[OLD_MEAN:.*]] = graph.read @decayed.exp_avg[0]
// CHECK:       %[[OLD_SQUARE:.*]] = graph.read @decayed.exp_avg_sq[0]
// CHECK:       %[[MEAN:.*]] = arith.select %{{.*}}, %[[OLD_MEAN]]
// CHECK-NEXT:  graph.write @decayed.exp_avg[0], %[[MEAN]]
// CHECK:       %[[SQUARE:.*]] = arith.select %{{.*}}, %[[OLD_SQUARE]]
// CHECK-NEXT:  graph.write @decayed.exp_avg_sq[0], %[[SQUARE]]
// CHECK:       %[[OLD:.*]] = graph.read @decayed.masters[0]
// CHECK:       %[[MASK:.*]] = graph.broadcast %[[FINITE]]
// CHECK-NEXT:  %[[NEW:.*]] = arith.select %[[MASK]], %{{.*}}, %[[OLD]]
// CHECK-NEXT:  graph.write @decayed.masters[0], %[[NEW]]
// CHECK-NEXT:  %[[COPY:.*]] = arith.truncf %[[NEW]]
// CHECK-NEXT:  graph.write @decayed.compute[0], %[[COPY]]

// Clipping, AdamW and the cast are one pass over the group.
// FUSED: graph.fusion{{.*}} -> (tensor<8192xf32>, tensor<8192xf32>, tensor<8192xf32>, tensor<8192xbf16>)

// Packed, it reads a gradient, a word and a weight, and writes the last two.
// PACKED:      graph.group @decayed {decayed, {{.*}} optimizer = {exp_avg = @decayed.packed, exp_avg_sq = @decayed.packed}, packed
// PACKED:      %[[NEW:.*]]:2 = graph.fusion{{.*}} -> (tensor<8192x{{bf16|i32}}>, tensor<8192x{{bf16|i32}}>)
// PACKED:      graph.write @decayed.packed[0], %[[NEW]]
// PACKED-NEXT: graph.write @decayed.masters[0], %[[NEW]]
