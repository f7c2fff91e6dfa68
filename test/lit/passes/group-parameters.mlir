// RUN: lfc-opt %s --split-input-file --group-parameters | FileCheck %s

// CHECK:     graph.state @decayed.compute weights : tensor<8192xbf16>
// CHECK:     graph.state @decayed.gradients gradients : tensor<8192xf32>
// CHECK:     graph.group @decayed {compute = @decayed.compute, decayed,
// CHECK:     graph.parameter @first {{.*}} in @decayed[0]
// CHECK:     graph.group @undecayed {gradients = @undecayed.gradients, length
// CHECK:     graph.parameter @scale {{.*}} in @undecayed[0]
// CHECK:     graph.parameter @second {{.*}} in @decayed[256]
graph.parameter @first : tensor<3x50xf32> ["out", "in"] [#graph.segment<name = "first", shape = [3, 50], mean = 0.0 : f32, deviation = 0.02 : f32>]
graph.parameter @scale : tensor<3xf32> ["hidden"] [#graph.segment<name = "scale", shape = [3], mean = 0.0 : f32, deviation = 0.02 : f32>]
graph.parameter @second : tensor<3x3xf32> ["out", "in"] [#graph.segment<name = "second", shape = [3, 3], mean = 0.0 : f32, deviation = 0.02 : f32>]

func.func @train() {
  %0 = graph.weight @second : tensor<3x3xbf16>
  %1 = graph.weight @scale : tensor<3xf32>
  return
}

// -----

// Groups follow from the axes that gradients are summed over, and layers from each other.
dist.mesh ["pp", "dp", "tp"] [1, 4, 2] {layout = {heads = ["tp"]}}
// CHECK:      graph.group @decayed {{.*}} length = 512 {{.*}} replicas = 1 : i64, shards = 4 : i64, summed = ["dp"], zero = 1
// CHECK-NEXT: graph.parameter @cut {{.*}} in @decayed[0]
// CHECK-NEXT: graph.parameter @same_layer {{.*}} in @decayed[128]
// CHECK-NEXT: graph.group @decayed1 {{.*}} replicas = 2 : i64, shards = 4
// CHECK-NEXT: graph.parameter @copied
// CHECK-NEXT: graph.group @decayed2 {{.*}} replicas = 1 : i64, shards = 8 : i64, summed = ["dp", "tp"]
// CHECK-NEXT: graph.parameter @summed_over_both
// CHECK-NEXT: graph.group @decayed3
// CHECK-NEXT: graph.parameter @next_layer
graph.parameter @cut : tensor<4x4xf32> ["heads", "in"] [#graph.segment<name = "cut", shape = [4, 4], mean = 0.0 : f32, deviation = 0.02 : f32>] {summed = ["dp"]}
graph.parameter @same_layer : tensor<4x4xf32> ["heads", "in"] [#graph.segment<name = "same_layer", shape = [4, 4], mean = 0.0 : f32, deviation = 0.02 : f32>] {summed = ["dp"]}
graph.parameter @copied : tensor<4x4xf32> ["out", "in"] [#graph.segment<name = "copied", shape = [4, 4], mean = 0.0 : f32, deviation = 0.02 : f32>] {summed = ["dp"]}
graph.parameter @summed_over_both : tensor<4x4xf32> ["out", "in"] [#graph.segment<name = "summed_over_both", shape = [4, 4], mean = 0.0 : f32, deviation = 0.02 : f32>] {summed = ["dp", "tp"]}
graph.parameter @next_layer : tensor<4x4xf32> ["heads", "in"] [#graph.segment<name = "next_layer", shape = [4, 4], mean = 0.0 : f32, deviation = 0.02 : f32>] {summed = ["dp"]}

func.func @train() {
  %0 = graph.weight @cut {graph.layer = 0} : tensor<4x4xf32>
  %1 = graph.weight @same_layer {graph.layer = 0} : tensor<4x4xf32>
  %2 = graph.weight @next_layer {graph.layer = 1} : tensor<4x4xf32>
  return
}
