// RUN: lfc-opt %s --differentiate --expand-experts | FileCheck %s --implicit-check-not=graph.experts --implicit-check-not=graph.dispatch --implicit-check-not=matmul

// Four ranks with four experts each: at worst, one gets both choices of all twenty tokens.
// RUN: echo 'dist.mesh ["pp", "dp"] [1, 4] {layout = {experts = ["dp"]}}' > %t.mesh
// RUN: cat %t.mesh %s | lfc-opt --differentiate --expand-experts | FileCheck %s --check-prefix=ALL --implicit-check-not=dist.repeat
// ALL: %[[ROUTES:.*]] = dist.collective all_gather {{.*}} -> tensor<4x17xi32>
// ALL: dist.exchange to_experts {{.*}} by %[[ROUTES]] {{.*}} -> tensor<40x1xf32>
// ALL: dist.exchange to_experts {{.*}} by %[[ROUTES]] {{.*}} -> tensor<40x8xf32>
// ALL: graph.grouped_matmul {{.*}}mean_rows = 10{{.*}} -> tensor<40x12xf32>
// ALL: dist.exchange from_experts {{.*}} -> tensor<10x8xf32>

// Further rounds fill in the first one's rows, and add to its gradients.
// RUN: cat %t.mesh %s | lfc-opt --differentiate --expand-experts=reserve=1.5 | FileCheck %s --check-prefix=SOME
// SOME:      %[[FIRST:.*]] = dist.exchange from_experts {{.*}} (tensor<15x8xf32>, tensor<4x17xi32>) -> tensor<10x8xf32>
// SOME-NEXT: dist.repeat {{.*}} carrying(%[[FIRST]])
// SOME:        %[[NEXT:.*]] = dist.exchange from_experts {{.*}} init %arg
// SOME-NEXT:   graph.yield %[[NEXT]]
// SOME:      dist.repeat {{.*}} -> (tensor<10x8xf32>, tensor<10x1xf32>, tensor<4x2x6x8xf32>, tensor<4x8x6xf32>)

graph.parameter @gate_up : tensor<4x2x6x8xf32> ["experts", "gate_up", "expert_width", "expert_input"] [#graph.segment<name = "gate_up", shape = [4, 2, 6, 8], mean = 0.0 : f32, deviation = 0.02 : f32>]
graph.parameter @down : tensor<4x8x6xf32> ["experts", "expert_input", "expert_width"] [#graph.segment<name = "down", shape = [4, 8, 6], mean = 0.0 : f32, deviation = 0.02 : f32>]

// Five tokens with two experts each are ten rows, which are sorted once.
// CHECK: graph.dispatch {{.*}} -> (tensor<10xi32>, tensor<10xi32>, tensor<5x2xi32>, tensor<5xi32>)
// CHECK: graph.grouped_matmul {{.*}} -> tensor<10x12xf32>
// CHECK: graph.grouped_matmul {{.*}} -> tensor<10x8xf32>
// CHECK: graph.grouped_matmul {{.*}}input_gradient{{.*}} -> tensor<10x6xf32>
// CHECK: graph.grouped_matmul {{.*}}weight_gradient{{.*}} -> tensor<4x8x6xf32>
// CHECK: graph.grouped_matmul {{.*}}weight_gradient{{.*}} -> tensor<4x2x6x8xf32>
func.func @train(%x: tensor<5x8xf32>, %ids: tensor<5x2xi32>, %weights: tensor<5x2xf32>) {
  %gate_up = graph.weight @gate_up : tensor<4x2x6x8xf32>
  %down = graph.weight @down : tensor<4x8x6xf32>
  %y = graph.experts %x, %ids, %weights, %gate_up, %down : (tensor<5x8xf32>, tensor<5x2xi32>, tensor<5x2xf32>, tensor<4x2x6x8xf32>, tensor<4x8x6xf32>) -> tensor<5x8xf32>
  %loss = graph.reduce sum %y [0, 1] : tensor<5x8xf32> -> tensor<f32>
  graph.report "loss", %loss : tensor<f32>
  graph.minimize %loss : tensor<f32>
  return
}
