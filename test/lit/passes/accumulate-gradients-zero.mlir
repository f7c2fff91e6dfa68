// DEFINE: %{run} = lfc-opt %s --cut-stages=micro-batches=3
// RUN: %{run} --group-parameters=zero=0 --accumulate-gradients | FileCheck %s --check-prefix=ZERO0 --implicit-check-not=dist.collective
// RUN: %{run} --group-parameters=zero=1 --accumulate-gradients | FileCheck %s --check-prefix=ZERO1 --implicit-check-not=dist.collective
// RUN: %{run} --group-parameters=zero=2 --accumulate-gradients | FileCheck %s --check-prefix=ZERO2 --implicit-check-not=accumulator

dist.mesh ["pp", "dp"] [1, 2]
graph.parameter @w : tensor<4x4xf32> ["out", "in"] [#graph.segment<name = "w", shape = [4, 4], mean = 0.0 : f32, deviation = 0.02 : f32>] {summed = ["dp"]}

// Below stage 2, only the last micro-batch communicates.
// ZERO0-LABEL: func.func @train.last
// ZERO0:       %[[SUM:.*]] = dist.collective all_reduce
// ZERO0-NEXT:  graph.write @decayed.gradients[0], %[[SUM]] : tensor<128xf32>

// ZERO1-LABEL: func.func @train.next
// ZERO1:       graph.write @decayed.accumulator
// ZERO1-LABEL: func.func @train.last
// ZERO1:       %[[SHARD:.*]] = dist.collective reduce_scatter
// ZERO1-NEXT:  graph.write @decayed.gradients[0], %[[SHARD]] : tensor<128xf32>

// ZERO2-LABEL: func.func @train.first
// ZERO2:       reduce_scatter
// ZERO2-LABEL: func.func @train.next
// ZERO2:       %[[SHARD:.*]] = dist.collective reduce_scatter
// ZERO2:       arith.addf %{{.*}}, %[[SHARD]] : tensor<128xf32>
func.func @train(%x: tensor<4x4xf32>) {
  %g = graph.matmul %x, %x : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  graph.accumulate @w, %g : tensor<4x4xf32>
  return
}
