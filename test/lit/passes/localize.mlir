// RUN: lfc-opt %s --shard-parameters --localize | FileCheck %s --implicit-check-not=dist.shardings

dist.mesh ["pp", "cp", "tp"] [1, 2, 2] {ring = ["cp"], layout = {vocabulary = ["tp"]}}
// CHECK: graph.parameter @table : tensor<4x4xf32>
graph.parameter @table : tensor<8x4xf32> ["vocabulary", "hidden"] [#graph.segment<name = "table", shape = [8, 4], mean = 0.0 : f32, deviation = 0.02 : f32>]

// Random numbers keep the whole tensor's indices, and the ring's axis deals in zigzag.
// CHECK-LABEL: @random
// CHECK: %[[ALL:.*]] = graph.random {{.*}} -> tensor<2x16xf32>
// CHECK: graph.slice %[[ALL]] {{.*}} coordinate = 1, count = 2, zigzag = true>, #graph.share<dimension = 1, coordinate = 2, count = 2>] {{.*}} -> tensor<2x4xf32>
func.func @random(%state: tensor<8xi32>) {
  %x = graph.random %state {dist.shardings = [#dist.sharding<[[], ["cp", "tp"]]>]} : tensor<8xi32> -> tensor<2x16xf32>
  %sum = graph.reduce sum %x [0, 1] {dist.shardings = [#dist.sharding<[] unreduced ["cp", "tp"]>]} : tensor<2x16xf32> -> tensor<f32>
  graph.report "loss", %sum : tensor<f32>
  return
}

// Ids of other ranks' rows give zeros, and are skipped in the gradient.
// CHECK-LABEL: @look_up
// CHECK: %[[ROWS:.*]] = graph.embedding {{.*}} (tensor<4x4xf32>, tensor<3xi32>)
// CHECK: arith.select %{{.*}}, %[[ROWS]], %cst
// CHECK: graph.scatter_add {{.*}} {skipped_id = 4 : i64}
func.func @look_up(%ids: tensor<3xi32>) {
  %table = graph.weight @table {dist.shardings = [#dist.sharding<[["tp"], []]>]} : tensor<8x4xf32>
  %rows = graph.embedding %table[%ids] {dist.shardings = [#dist.sharding<[[], []] unreduced ["tp"]>]} : (tensor<8x4xf32>, tensor<3xi32>) -> tensor<3x4xf32>
  %sum = dist.collective all_reduce on #dist.channel<"activations" over ["tp"] of 2> %rows {dist.shardings = [#dist.sharding<[[], []]>]} : tensor<3x4xf32> -> tensor<3x4xf32>
  %zeros = arith.constant {dist.shardings = [#dist.sharding<[["tp"], []]>]} dense<0.0> : tensor<8x4xf32>
  %gradient = graph.scatter_add %zeros[%ids], %sum {dist.shardings = [#dist.sharding<[["tp"], []]>]} : (tensor<8x4xf32>, tensor<3xi32>, tensor<3x4xf32>) -> tensor<8x4xf32>
  graph.accumulate @table, %gradient : tensor<8x4xf32>
  return
}
