// RUN: lfc-opt %s --freeze-model=nf4 | FileCheck %s

// Only the layers' matrices are quantized, and a correction bias is no longer moved.
// CHECK: graph.parameter @up {{.*}}<optimizer = frozen, storage_kind = nf4
// CHECK: graph.parameter @router {{.*}}<optimizer = frozen, storage_kind = base
// CHECK: graph.parameter @bias {{.*}} {training = #graph.training<optimizer = frozen, storage_kind = base>}
// CHECK: graph.parameter @head {{[^{]*$}}
// CHECK-NOT: graph.accumulate
module attributes {graph.model = {vocabulary = 8, new_tensors = ["head"]}} {
graph.parameter @up : tensor<8x8xf32> ["intermediate", "hidden"] [#graph.segment<name = "up", shape = [8, 8], mean = 0.0 : f32, deviation = 0.02 : f32>]
graph.parameter @router : tensor<8x8xf32> ["scores", "hidden"] [#graph.segment<name = "router", shape = [8, 8], mean = 0.0 : f32, deviation = 0.02 : f32>]
graph.parameter @bias : tensor<8xf32> ["scores"] [#graph.segment<name = "bias", shape = [8], mean = 0.0 : f32, deviation = 0.02 : f32>] {balancing_rate = 0.25 : f32}
graph.parameter @head : tensor<1x8xf32> ["scalar", "hidden"] [#graph.segment<name = "head", shape = [1, 8], mean = 0.0 : f32, deviation = 0.02 : f32>]

func.func @train(%x: tensor<2x8xf32>, %counts: tensor<8xf32>) {
  %up = graph.weight @up : tensor<8x8xf32>
  %y = graph.matmul %x, %up {graph.layer = 0, transpose_rhs} : (tensor<2x8xf32>, tensor<8x8xf32>) -> tensor<2x8xf32>
  %router = graph.weight @router : tensor<8x8xf32>
  %scores = graph.matmul %y, %router {exact, graph.layer = 0, transpose_rhs} : (tensor<2x8xf32>, tensor<8x8xf32>) -> tensor<2x8xf32>
  graph.accumulate @bias, %counts : tensor<8xf32>
  return
}
}
