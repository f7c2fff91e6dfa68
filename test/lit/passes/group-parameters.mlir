// RUN: lfc-opt %s --group-parameters | FileCheck %s

// CHECK-DAG: graph.group @undecayed {gradients = @undecayed.gradients, masters = @undecayed.masters}
// CHECK-DAG: graph.group @decayed {compute = @decayed.compute, decayed,
// CHECK-DAG: graph.state @decayed.compute weights : tensor<8192xbf16>
// CHECK-DAG: graph.state @decayed.gradients gradients : tensor<8192xf32>
// CHECK:     graph.parameter @first {{.*}} in @decayed[0]
// CHECK:     graph.parameter @scale {{.*}} in @undecayed[0]
// CHECK:     graph.parameter @second {{.*}} in @decayed[256]
graph.parameter @first : tensor<3x50xf32> ["out", "in"] [#graph.segment<name = "first", shape = [3, 50], mean = 0.0 : f32, deviation = 0.02 : f32>]
graph.parameter @scale : tensor<3xf32> ["hidden"] [#graph.segment<name = "scale", shape = [3], mean = 0.0 : f32, deviation = 0.02 : f32>]
graph.parameter @second : tensor<3x3xf32> ["out", "in"] [#graph.segment<name = "second", shape = [3, 3], mean = 0.0 : f32, deviation = 0.02 : f32>]

// CHECK: graph.read @decayed.compute[256] : tensor<3x3xbf16>
// CHECK: graph.read @undecayed.masters[0] : tensor<3xf32>
func.func @train() {
  %0 = graph.weight @second : tensor<3x3xbf16>
  %1 = graph.weight @scale : tensor<3xf32>
  return
}
