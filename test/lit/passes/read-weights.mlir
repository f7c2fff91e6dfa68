// RUN: lfc-opt %s --group-parameters=zero=0 --read-weights | FileCheck %s --check-prefix=WHOLE
// RUN: lfc-opt %s --group-parameters=zero=1 --read-weights | FileCheck %s --check-prefix=COPY
// RUN: lfc-opt %s --group-parameters=zero=3 --read-weights | FileCheck %s --implicit-check-not=all_gather

dist.mesh ["pp", "dp"] [1, 2]
graph.parameter @a : tensor<4x4xf32> ["out", "in"] [#graph.segment<name = "a", shape = [4, 4], mean = 0.0 : f32, deviation = 0.02 : f32>] {summed = ["dp"]}
graph.parameter @b : tensor<4x4xf32> ["out", "in"] [#graph.segment<name = "b", shape = [4, 4], mean = 0.0 : f32, deviation = 0.02 : f32>] {summed = ["dp"]}

// WHOLE: graph.read @decayed.masters[0] {{.*}} : tensor<4x4xf32>
// COPY:  graph.read @decayed.gathered[0] {{.*}} : tensor<4x4xf32>

// At stage 3 each layer is gathered while the one before runs, and again for the backward pass.
// CHECK: %[[A:.*]] = graph.read @decayed.masters
// CHECK: all_gather {{.*}} %[[A]] {{.*}} tensor<128xf32> -> tensor<256xf32>
// CHECK: %[[B:.*]] = graph.read @decayed1.masters
// CHECK: all_gather {{.*}} %[[B]]
// CHECK: graph.matmul
// CHECK: %[[AGAIN:.*]] = graph.read @decayed.masters
// CHECK: all_gather {{.*}} %[[AGAIN]]
// CHECK: graph.matmul
// CHECK: graph.matmul {{.*}}input_gradient
func.func @train(%x: tensor<4x4xf32>) {
  %a = graph.weight @a {graph.layer = 0} : tensor<4x4xf32>
  %b = graph.weight @b {graph.layer = 1} : tensor<4x4xf32>
  %y = graph.matmul %x, %a : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %z = graph.matmul %y, %b : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %dx = graph.matmul %z, %a {graph.phase = "input_gradient"} : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return
}
